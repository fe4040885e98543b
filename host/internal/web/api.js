// Calls to the server, and the key that they carry.

const $ = (id) => document.getElementById(id);

// A proxy may serve the page at "/prefix" as well as at "/prefix/".
const apiRoot = location.origin + location.pathname.replace(/\/?$/, "/");

// A browser that blocks cookies refuses storage too. The key then lasts until a reload.
const keyStore = (() => {
  try {
    return sessionStorage;
  } catch {
    return {};
  }
})();
const keyName = `belay key ${apiRoot}`;

// askForKey resolves when the user closes the dialog.
function askForKey() {
  if (!$("login").open) {
    $("refused").hidden = !keyStore[keyName];
    $("key").value = "";
    $("login").showModal();
  }
  return new Promise((resolve) => $("login").addEventListener("close", resolve, { once: true }));
}

$("login").addEventListener("submit", () => {
  // A header holds bytes, and the server compares them as UTF-8.
  keyStore[keyName] = String.fromCharCode(...new TextEncoder().encode($("key").value.trim()));
});

// call returns a successful response, or throws the server's message. It asks for the key until one works.
async function call(route, { body, signal, timeout }) {
  for (;;) {
    const key = keyStore[keyName];
    const response = await fetch(apiRoot + route, {
      method: body ? "POST" : "GET",
      headers: { ...(key && { Authorization: `Bearer ${key}` }), ...(body && { "Content-Type": "application/json" }) },
      body: body && JSON.stringify(body),
      signal: signal ?? AbortSignal.timeout(timeout),
    }).catch((cause) => {
      throw new Error("The server cannot be reached.", { cause });
    });
    if (response.ok) return response;
    const failure = await response.json().catch(() => null); // A proxy's error is no JSON.
    if (response.status !== 401) throw new Error(failure?.error?.message ?? `The server answered ${response.status}.`);
    if (key === keyStore[keyName]) await askForKey();
  }
}

// chunks yields the values of a stream of server-sent events, and throws if it fails or is cut short.
async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection ended before the reply did.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (!line.startsWith("data: ")) continue;
      if (line.startsWith("data: [DONE]")) return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
