/** Prints the two variables, and starts the probe with its own environment, then with a new one. */
public class Launch {
    public static void main(String[] arguments) throws Exception {
        System.out.println("java: " + System.getenv("LD_PRELOAD") + " " + System.getenv("PYTHONPATH"));
        ProcessBuilder probe = new ProcessBuilder("./probe.py").inheritIO();
        probe.start().waitFor();
        probe.environment().clear();
        probe.environment().put("LD_PRELOAD", "./libown.so");
        System.exit(probe.start().waitFor());
    }
}
