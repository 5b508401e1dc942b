// Uses the code interpreter's SDK as its README does, and prints what it saw.
import { Sandbox } from "@e2b/code-interpreter";

const sandbox = await Sandbox.create();
const seen = { streamed: "" };
await sandbox.runCode("x = 41; print('é☃')", { onStdout: ({ line }) => (seen.streamed += line) });
seen.value = (await sandbox.runCode("x + 1")).text;
seen.error = (await sandbox.runCode("1 / 0")).error.name;
seen.png = (await sandbox.runCode("import matplotlib.pyplot as p; p.plot([1, 2]); p.show()")).results[0].png.slice(0, 6);
const context = await sandbox.createCodeContext({ language: "javascript" });
seen.javascript = (await sandbox.runCode("await Promise.resolve(6 * 7)", { context })).text;
await sandbox.removeCodeContext(context);
seen.timeout = await sandbox.runCode("while True: pass", { timeoutMs: 1000 }).catch((error) => error.name);
seen.kept = (await sandbox.runCode("x")).text;
await sandbox.files.write("a.txt", "from node");
seen.command = (await sandbox.commands.run("cat a.txt")).stdout;
seen.signed = await (await fetch(await sandbox.downloadUrl("a.txt"))).text();
await sandbox.kill();
console.log(JSON.stringify(seen));
