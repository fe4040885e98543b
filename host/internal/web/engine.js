// The live view of the engine.

const pollInterval = 1000;
const chartPoints = 60;

// chart returns a function that adds a reading to a figure. The vertical axis runs from zero to the peak in view.
function chart(figure, format) {
  const values = [];
  return (value, caption = format(value)) => {
    if (values.push(value) > chartPoints) values.shift();
    const peak = Math.max(...values);
    const points = values.map((v, i) => `${(100 * i) / (values.length - 1 || 1)},${100 - (100 * v) / (peak || 1)}`).join(" ");
    figure.querySelector("polyline").setAttribute("points", points);
    figure.querySelector("path").setAttribute("d", `M0,100 ${points} V100Z`);
    figure.querySelector("b").textContent = caption;
    figure.querySelector("small").textContent = peak ? `peak ${format(peak)}` : "";
  };
}

const plotRate = chart($("rate"), (rate) => rate.toFixed(rate && rate < 10 ? 1 : 0));
const plotQueue = chart($("queue"), String);
const plotKV = chart($("kv"), (share) => `${Number((100 * share).toPrecision(2))}%`);

// setText leaves equal text alone, which keeps a selection in it and a screen reader quiet.
function setText(id, text) {
  if ($(id).textContent !== text) $(id).textContent = text;
}

function showStatus(text, detail = "") {
  setText("status", text);
  $("status").title = detail;
  $("engine").classList.toggle("down", text !== "Live");
}

function showEngine(now, before) {
  showStatus(now.stopped ? "Stopped" : "Live");
  setText("model", now.model);
  setText("refusal", now.refusal ? `There is no chat, as ${now.refusal}.` : "");
  $("composer").hidden = $("welcome").hidden = $("settings").hidden = $("clear").hidden = !!now.refusal;
  setText("device", `${now.devices > 1 ? `${now.devices} × ` : ""}${now.device}`);
  setText("platform", now.platform);
  setText("context", `${now.context.toLocaleString("en")} tokens`);
  setText("restarts", String(now.restarts));
  $("attach").hidden = !now.max_images;
  $("simulated").hidden = $("caveat").hidden = !now.simulated;
  // The total starts again from zero when the server does.
  plotRate(before ? (1000 * Math.max(0, now.output_tokens - before.output_tokens)) / (now.time - before.time) : 0);
  plotQueue(now.running + now.waiting, `${now.running} + ${now.waiting}`);
  plotKV(now.kv_usage);
}

async function watchEngine() {
  for (let before = null; ; ) {
    try {
      const response = await call("web/engine", { timeout: 10 * pollInterval });
      const now = { time: performance.now(), ...(await response.json()) };
      showEngine(now, before);
      before = now;
    } catch (error) {
      showStatus("Offline", error.message);
      before = null;
    }
    await new Promise((resolve) => setTimeout(resolve, pollInterval));
    // A hidden tab gets no frames, so it asks for nothing.
    await new Promise(requestAnimationFrame);
  }
}

watchEngine();
