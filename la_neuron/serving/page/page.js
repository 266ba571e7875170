// Labels come from the user and from the model, so they only ever reach the page as textContent.
const COLOURS = ["#1f5fd6", "#c2185b", "#00796b", "#b45309", "#6d28d9", "#4d7c0f", "#0e7490", "#b91c1c"];
const element = (id) => document.getElementById(id);
const colours = new Map();
let file = null;
let running = null;

// As in results/drawing.py: most confidences are above 0.995, and differ only in their nines.
function confidenceText(confidence) {
  const shown = confidence < 1 ? Math.min(confidence, 0.999999) : 1;
  return [2, 3, 4, 5, 6].map((decimals) => shown.toFixed(decimals)).find((text) => text < 1) ?? "1.00";
}

function say(text, isError = false) {
  element("status").textContent = text;
  element("status").classList.toggle("error", isError);
}

function clear() {
  element("marks").replaceChildren();
  element("found").replaceChildren();
}

function draw({ label, coordinates, confidence }, [width, height]) {
  if (!colours.has(label)) colours.set(label, COLOURS[colours.size % COLOURS.length]);
  const [x1, y1, x2, y2] = coordinates.map((at, index) => (100 * at) / (index % 2 ? height : width));
  const [mark, caption, row] = ["span", "span", "li"].map((tag) => document.createElement(tag));
  mark.className = coordinates.length === 2 ? "mark point" : y1 < 4 ? "mark high" : "mark";
  Object.assign(mark.style, { left: `${x1}%`, top: `${y1}%` });
  if (coordinates.length === 4) Object.assign(mark.style, { width: `${x2 - x1}%`, height: `${y2 - y1}%` });
  caption.textContent = label;
  row.textContent = confidence === null ? label : `${label} ${confidenceText(confidence)}`;
  for (const each of [mark, row]) each.style.setProperty("--colour", colours.get(label));
  mark.append(caption);
  element("marks").append(mark);
  element("found").append(row);
}

// The result is the authority: it may drop or merge boxes that were streamed.
function show(result) {
  clear();
  const lists = [
    [result.xyxy, result.labels, result.confidence],
    [result.points, result.point_labels, result.point_confidence],
  ];
  for (const [places, labels, scores] of lists) {
    places.forEach((at, index) => draw({ label: labels[index], coordinates: at, confidence: scores[index] }, result.image_size));
  }
  return [`${result.xyxy.length + result.points.length} found`, ...result.notices];
}

async function* records(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    yield* lines.map((line) => JSON.parse(line));
  }
}

async function ask(signal) {
  const task = element("task").value;
  const query = task === "detect_text" ? {} : { [task === "detect" ? "labels" : "phrase"]: element("query").value };
  const headers = element("key").value ? { Authorization: `Bearer ${element("key").value}` } : {};
  const address = `invocations?${new URLSearchParams({ task, ...query, stream: true })}`;
  const response = await fetch(address, { method: "POST", body: file, headers, signal });
  if (response.status === 401) {
    element("key").hidden = false;
    element("key").focus();
    throw new Error("This server needs its API key. Type it above.");
  }
  const { naturalWidth, naturalHeight } = element("picture");
  let summary = [];
  for await (const record of records(response)) {
    if (record.error) throw new Error(record.error);
    if (record.detection) draw(record.detection, [naturalWidth, naturalHeight]);
    if (record.result) summary = show(record.result);
    if (record.done) return [`${summary[0]} by ${record.model.name}`, ...summary.slice(1)].join("\n");
  }
  throw new Error("The answer broke off. Try again.");
}

function stop() {
  running?.abort();
  clear();
  colours.clear();
  say("");
}

async function find() {
  stop();
  if (!file) return say("Choose a picture first.", true);
  const { signal } = (running = new AbortController());
  say("Looking…");
  try {
    say(await ask(signal));
  } catch (error) {
    if (!signal.aborted) say(error.message, true);
  }
}

function choose(chosen) {
  if (!chosen) return;
  stop();
  file = null;
  const picture = element("picture");
  const reveal = (shown) => ([element("stage").hidden, element("hint").hidden] = [!shown, shown]);
  picture.onerror = () => {
    reveal(false);
    say("This browser cannot show that file. Choose a JPEG, PNG or WebP picture.", true);
  };
  picture.onload = () => {
    reveal(true);
    file = chosen;
    if (element("form").checkValidity()) find();
  };
  URL.revokeObjectURL(picture.src);
  picture.src = URL.createObjectURL(chosen);
}

element("form").addEventListener("submit", (event) => {
  event.preventDefault();
  find();
});
element("task").addEventListener("change", () => (element("query").disabled = element("task").value === "detect_text"));
element("file").addEventListener("change", (event) => choose(event.target.files[0]));
document.addEventListener("paste", (event) => choose(event.clipboardData.files[0]));
document.addEventListener("dragover", (event) => event.preventDefault());
document.addEventListener("drop", (event) => {
  event.preventDefault();
  choose(event.dataTransfer.files[0]);
});
