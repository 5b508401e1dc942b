// Connects xterm.js to a sandbox's shell. Output is asked for by its offset, and keys are sent in order.
"use strict";

(async () => {
  const box = document.getElementById("terminal");
  // A guest's output can draw, but cannot make a link that opens anything.
  const terminal = new Terminal({ fontFamily: "ui-monospace, monospace", fontSize: 13, linkHandler: { activate() {} } });
  const fit = new FitAddon.FitAddon();
  terminal.loadAddon(fit);
  terminal.attachCustomKeyEventHandler(({ key, shiftKey }) => !(key === "Tab" && shiftKey));
  terminal.open(box);
  fit.fit();

  async function call(route, query, method = "POST", body = undefined) {
    const headers = { "X-CSRFToken": box.dataset.token, "Content-Type": "application/octet-stream" };
    headers["HX-Request"] = "true"; // So an error comes as text, and waiting for output does not count as activity.
    const reply = await fetch(`${route}/?${new URLSearchParams(query)}`, { method, headers, body });
    if (reply.headers.has("HX-Redirect")) throw new Error("You are signed out.");
    if (!reply.ok) throw new Error(await reply.text());
    return reply;
  }

  const size = () => ({ columns: terminal.cols, rows: terminal.rows });
  try {
    const { command } = await (await call("attach", size())).json();
    let [typed, sent] = ["", Promise.resolve()];
    const send = (step) => (sent = sent.then(step).catch((error) => toast(error.message)));
    terminal.onData((keys) => {
      if (!typed) send(() => call("keys", { command }, "POST", [typed, (typed = "")][0]));
      typed += keys;
    });
    terminal.onResize(() => send(() => call("resize", { command, ...size() })));
    addEventListener("resize", () => fit.fit());
    terminal.focus();
    for (let offset = 0, code = null; ; ) {
      const reply = await call("output", { command, offset }, "GET");
      const data = new Uint8Array(await reply.arrayBuffer());
      await new Promise((written) => terminal.write(data, written));
      [offset, code] = [reply.headers.get("X-Offset"), reply.headers.get("X-Exit-Code")];
      if (code !== null) return terminal.writeln(`\r\n[The shell ended with ${code}. Reload the page for a new one.]`);
    }
  } catch (error) {
    toast(error.message);
  } finally {
    terminal.options.disableStdin = true;
  }
})();
