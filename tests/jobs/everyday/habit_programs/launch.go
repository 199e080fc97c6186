// Prints the two variables, and starts its arguments. Go reads the kernel's array, and calls the kernel itself.
package main

import (
	"fmt"
	"os"
	"os/exec"
)

func main() {
	fmt.Printf("go: LD_PRELOAD=%s PYTHONPATH=%s\n", os.Getenv("LD_PRELOAD"), os.Getenv("PYTHONPATH"))
	command := exec.Command(os.Args[1], os.Args[2:]...)
	command.Stdout, command.Stderr = os.Stdout, os.Stderr
	if command.Run() != nil {
		os.Exit(1)
	}
}
