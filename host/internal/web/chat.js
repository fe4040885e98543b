// The conversation, the box in which the user writes, and the sampling settings.

let conversation = [];
// The controller of the request in progress, or null.
let running = null;

// following runs change, and keeps the end of the conversation in view unless the user has scrolled away.
function following(change) {
  const view = $("scroller");
  const atEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 40;
  change();
  if (atEnd) view.scrollTop = view.scrollHeight;
}

// Reply shows one answer. It draws at most once a frame, however fast the tokens come.
class Reply {
  content = "";
  reasoning = "";
  #unseen = { content: "", reasoning: "" };
  #frame = 0;
  #finishReason;
  #tokens = 0;
  #first;
  #last;
  #fold = element("details", { hidden: true }, element("summary", {}, "Reasoning"), element("div"));
  #answer = element("div", { className: "answer" });
  #footer = element("footer");
  #views = { content: new Markdown(this.#answer), reasoning: new Markdown(this.#fold.lastChild) };
  node = element("article", { className: "reply", ariaBusy: "true" }, this.#fold, this.#answer, this.#footer);

  add({ choices: [choice], usage }) {
    this.#tokens = usage?.completion_tokens ?? this.#tokens;
    if (!choice) return;
    this.#last = { time: performance.now(), tokens: this.#tokens };
    this.#first ??= this.#last;
    this.#finishReason = choice.finish_reason;
    for (const part in this.#views) {
      this[part] += choice.delta[part] ?? "";
      this.#unseen[part] += choice.delta[part] ?? "";
    }
    this.#frame ||= requestAnimationFrame(() => following(() => this.#draw()));
  }

  #draw() {
    cancelAnimationFrame(this.#frame);
    this.#frame = 0;
    this.#fold.hidden = !this.reasoning;
    for (const part in this.#views) {
      if (this.#unseen[part]) this.#views[part].write(this.#unseen[part]);
      this.#unseen[part] = "";
    }
  }

  // end draws the rest, and says how the reply ended.
  end(note) {
    this.#draw();
    for (const part in this.#views) this.#views[part].end();
    // The rate leaves out the wait for the first token. A shorter time would measure the network's bursts.
    const seconds = (this.#last?.time - this.#first?.time) / 1000;
    const rate = seconds > 0.2 && `${((this.#last.tokens - this.#first.tokens) / seconds).toFixed(1)} a second`;
    this.#footer.textContent = [
      note || (this.#finishReason === "length" && "Cut off at the token limit"),
      `${this.#tokens} ${this.#tokens === 1 ? "token" : "tokens"}`,
      rate && rate + ($("simulated").hidden ? "" : " (simulated)"),
    ].filter(Boolean).join(" · ");
    this.node.ariaBusy = "false";
  }
}

// requestBody leaves out every empty setting, so that the model's own default applies.
function requestBody(messages) {
  const settings = [...new FormData($("settings"))].filter(([, value]) => value !== "").map(([name, value]) => [name, Number(value)]);
  const system = $("system").value.trim() ? [{ role: "system", content: $("system").value }] : [];
  return {
    ...Object.fromEntries(settings),
    messages: [...system, ...messages],
    stream: true,
    stream_options: { include_usage: true, continuous_usage_stats: true },
  };
}

async function send(text) {
  const messages = conversation; // "New chat" replaces the list, and this reply must stay out of the new one.
  const images = takeAttached();
  const question = { role: "user", content: contentOf(images, text) };
  const bubble = element("div", { className: "user", dir: "auto" }, text);
  if (images.length) bubble.prepend(element("div", { className: "pictures" }, ...images.map(picture)));
  const reply = new Reply();
  const { signal } = setRunning(new AbortController());
  setPrompt("");
  $("error").textContent = "";
  $("log").append(bubble, reply.node);
  $("scroller").scrollTop = $("scroller").scrollHeight;

  let note = "";
  try {
    const response = await call("v1/chat/completions", { body: requestBody([...messages, question]), signal });
    for await (const chunk of chunks(response)) reply.add(chunk);
  } catch (error) {
    note = signal.aborted ? "Stopped" : "Failed";
    if (!signal.aborted) following(() => ($("error").textContent = error.message));
  }
  following(() => reply.end(note));
  if (!note || reply.content || reply.reasoning) {
    messages.push(question, { role: "assistant", content: reply.content });
  } else if (messages === conversation) {
    // Nothing came, so the message goes back to be sent again.
    bubble.remove();
    reply.node.remove();
    setPrompt([text, $("prompt").value].filter(Boolean).join("\n"));
    $("attached").prepend(...images.map(thumbnail));
  }
  setRunning(null);
}

function setRunning(controller) {
  if ([$("send"), $("stop")].includes(document.activeElement)) $("prompt").focus();
  $("send").hidden = !!controller;
  $("stop").hidden = !controller;
  return (running = controller);
}

function setPrompt(text) {
  $("prompt").value = text;
  fitPrompt();
}

function fitPrompt() {
  const box = $("prompt");
  box.style.height = "";
  if (box.value) box.style.height = `${box.scrollHeight}px`;
}

// Safari ends a composition before the key that ended it arrives, and marks that key with the code 229.
const composing = (event) => event.isComposing || event.keyCode === 229;

$("prompt").addEventListener("input", fitPrompt);
$("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || composing(event)) return;
  event.preventDefault();
  $("composer").requestSubmit();
});
$("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (running || filesInReading || !($("prompt").value.trim() || $("attached").firstChild)) return;
  if ($("settings").checkValidity()) return send($("prompt").value);
  $("panel").ariaExpanded = "true";
  $("settings").reportValidity();
});
$("stop").addEventListener("click", () => running?.abort());
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !composing(event)) running?.abort();
});
$("clear").addEventListener("click", () => {
  running?.abort();
  conversation = [];
  $("log").replaceChildren();
  $("error").textContent = "";
  $("panel").ariaExpanded = "false";
  $("prompt").focus();
});
$("panel").addEventListener("click", () => ($("panel").ariaExpanded = String($("panel").ariaExpanded !== "true")));
