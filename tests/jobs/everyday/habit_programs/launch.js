// Prints the two variables, and starts the probe with its own environment, then with new ones.
const { execFileSync, execSync } = require("child_process");

console.log("node:", process.env.LD_PRELOAD, process.env.PYTHONPATH);
execFileSync("./probe.py", { stdio: "inherit" });
execFileSync("./probe.py", { stdio: "inherit", env: { LD_PRELOAD: "./libown.so" } });
process.env.PYTHONPATH ??= "/own";
execSync("./probe.py", { stdio: "inherit" });
