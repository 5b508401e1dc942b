// Makes Node a kernel; agent/interpreter/kernel.py describes the channel, which is descriptor 3.
// Code is evaluated as a browser's console does it, so it may use `await` and declare a name again.
(() => {
  const crypto = require("node:crypto");
  const inspector = require("node:inspector");
  const net = require("node:net");
  const readline = require("node:readline");
  const util = require("node:util");
  const vm = require("node:vm");

  const LARGEST_MESSAGE = 8 << 20;
  const LARGEST_JSON = 1 << 20;
  const RECEIVER = Symbol.for("fumehood.receiver");

  delete process.env.FUMEHOOD_KERNEL;
  const channel = new net.Socket({ fd: 3 });
  const session = new inspector.Session();
  session.connect();
  for (const stream of [process.stdout, process.stderr]) stream._handle.setBlocking(true);
  let interrupt = () => {};
  process.on("SIGINT", () => interrupt());
  process.on("uncaughtException", (error) => console.error(error));

  function send(message) {
    const line = JSON.stringify(message);
    const size = Buffer.byteLength(line);
    channel.write((size > LARGEST_MESSAGE ? JSON.stringify({ type: "too_large", size }) : line) + "\n");
  }

  // The inspector only describes a value. This fetches the value itself.
  function valueOf({ objectId, value, unserializableValue }) {
    if (!objectId) return unserializableValue ? (0, eval)(unserializableValue) : value;
    let found;
    globalThis[RECEIVER] = (object) => (found = object);
    const functionDeclaration = "function () { 'use strict'; globalThis[Symbol.for('fumehood.receiver')](this) }";
    session.post("Runtime.callFunctionOn", { objectId, functionDeclaration });
    session.post("Runtime.releaseObject", { objectId });
    delete globalThis[RECEIVER];
    return found;
  }

  function evaluate(expression) {
    return new Promise((resolve, reject) => {
      interrupt = () => reject(Object.assign(new Error("the code was interrupted"), { name: "Interrupted" }));
      const settle = (failure, answer) => {
        if (failure) interrupt();
        else if (answer.exceptionDetails) reject(valueOf(answer.result));
        else resolve(valueOf(answer.result));
      };
      const start = () => {
        channel.write("\n");
        session.post("Runtime.evaluate", { expression, replMode: true, awaitPromise: true }, settle);
      };
      try {
        vm.runInNewContext("start()", { start }, { breakOnSigint: true });
      } catch {
        interrupt();
      }
    });
  }

  function formatsOf(value) {
    const formats = { "text/plain": util.inspect(value) };
    if (Array.isArray(value) || value?.constructor === Object) {
      try {
        if (JSON.stringify(value).length <= LARGEST_JSON) formats["application/json"] = value;
      } catch {
        // A cycle or a BigInt leaves only the text.
      }
    }
    return formats;
  }

  function setVariables(variables) {
    for (const [name, value] of Object.entries(variables)) {
      if (value === null) delete process.env[name];
      else process.env[name] = value;
    }
  }

  async function run(request) {
    // V8's generator cannot be reseeded.
    if (request.reseed) Math.random = () => crypto.randomBytes(6).readUIntBE(0, 6) / 2 ** 48;
    setVariables(request.changed_env);
    const before = Object.fromEntries(Object.keys(request.env).map((name) => [name, process.env[name] ?? null]));
    setVariables(request.env);
    try {
      const value = await evaluate(request.code);
      if (value !== undefined) send({ type: "result", main: true, formats: formatsOf(value) });
    } catch (thrown) {
      const error = util.types.isNativeError(thrown) ? thrown : { name: "Error", message: util.inspect(thrown) };
      const traceback = String(error.stack ?? "").split(/\n +at (?:Session\.post|interrupt) /)[0];
      send({ type: "error", name: String(error.name), value: String(error.message), traceback });
    }
    setVariables(before);
    channel.write("\0");
  }

  readline.createInterface({ input: channel }).on("line", (line) => run(JSON.parse(line)));
})();
