// The page's state, and what each control does to it.
import { addQuery, offerDemo, readQueries, suggestSample, writeQueries } from "./assets/queries.js";
import { openCamera, takeFrame, videoSize, watch } from "./assets/camera.js";
import { copy, curlCommand, save, saveDrawing, saveJson } from "./assets/exports.js";
import { paintPicture, readPicture } from "./assets/picture.js";
import { ask, withoutFind } from "./assets/request.js";
import { ResultsView } from "./assets/results.js";

const SAMPLE = "assets/sample.png";
const RETRY_MILLISECONDS = 1000;
const LIVE = "The camera is on.";
const LOADING = "The model is loading. This page will say when it is ready.";

const element = (id) => document.getElementById(id);
// Its `file` and `bytes`, what `readPicture` made of them, its upright `size`, and its `source`: a `url`, or `isOnDisk`.
let picture = null;
let latestChoice = null;
let running = null;
let view = null;
let camera = null; // from the click on: its `control`, whether it `isLive` yet, and its `last` answer

function say(text, kind = "") {
  Object.assign(element("status"), { textContent: text, className: kind });
  if (kind === "error") element("status").scrollIntoView({ block: "nearest" });
}

// The slider counts nines, as most confidences lie above 0.99: 1 is 0.9, and 3 is 0.999.
function lowestConfidence() {
  const nines = element("slider").valueAsNumber;
  return Number((1 - 10 ** -nines).toFixed(Math.floor(nines) + 2));
}

function refresh() {
  const lowest = lowestConfidence();
  const count = view.filter(lowest);
  element("lowest").textContent = lowest;
  element("shown").textContent = `${count} of ${view.found.length} shown`;
  element("slider").ariaValueText = String(lowest);
  element("copy").disabled = Boolean(camera?.isLive);
  element("save-json").disabled = element("save-drawing").disabled = !view.envelope || element("copy").disabled;
  element("results").hidden = false;
  element("command").hidden = true; // it held another threshold
}

function reset() {
  running?.abort();
  running = null;
  view = null;
  element("marks").replaceChildren();
  element("results").hidden = element("stop").hidden = true;
  say("");
}

async function find() {
  if (camera?.isLive) return; // each frame gets the queries as they stand
  reset();
  if (!picture) return say("Choose a picture first, or try the sample.", "error");
  const request = (running = new AbortController());
  const started = performance.now();
  view = new ResultsView(readQueries(), picture.size);
  element("stop").hidden = false;
  say("Looking…");
  try {
    for await (const records of ask(picture.sent, view.queries, element("key").value.trim(), request.signal)) {
      if (request !== running) return;
      records.forEach((record) => view.take(record));
      refresh();
    }
    const seconds = ((performance.now() - started) / 1000).toFixed(1);
    const unmatched = view.items.length - view.found.length;
    const aside = unmatched ? `, and ${unmatched} unmatched` : "";
    const summary = `${view.found.length} found by “${view.envelope.model.name}” in ${seconds} s${aside}.`;
    if (view.hasWarnings) say(`${summary} See the notes with the results.`, "warning");
    else say(summary);
  } catch (error) {
    if (request !== running) return;
    const partial = view.abandon() ? " The dashed boxes are unfinished, and more may be missing." : "";
    if (request.signal.aborted) say(`Stopped.${partial}`, "warning");
    else say(error.message + partial, "error");
    if (error.needsKey) {
      element("key-row").hidden = false;
      element("key").select();
    }
  }
  if (document.activeElement === element("stop")) element("find").focus();
  element("stop").hidden = true;
  remember();
}

// Returns whether it is now the page's picture.
async function show(chosen, source) {
  latestChoice = chosen;
  // A copy, as a browser will not send a file that has changed since it was chosen.
  const bytes = await chosen.arrayBuffer().catch(() => "");
  const file = new File([bytes], chosen.name);
  const { bitmap, ...files } = await readPicture(file).catch(() => ({}));
  if (chosen !== latestChoice) return;
  if (!bitmap) return say(`This browser cannot show ${file.name}. Choose a JPEG, PNG or WebP picture.`, "error");
  releaseCamera();
  reset();
  picture = { file, bytes, source, ...files, size: paintPicture(element("picture"), bitmap) };
  bitmap.pixels.close();
  element("name").textContent = `${file.name}, ${picture.size.join(" × ")}`;
  setStage(picture.size, false);
  return true;
}

function setStage([width, height], isLive) {
  element("stage").style.setProperty("--ratio", width / height);
  element("stage").hidden = false;
  element("hint").hidden = true;
  element("picture").hidden = element("name").hidden = isLive;
  element("video").hidden = element("rate").hidden = !isLive;
}

function showAnswer({ queries, records }, size, earlier = view) {
  view = new ResultsView(queries, size, earlier);
  records.forEach((record) => view.take(record));
  refresh();
}

async function startCamera() {
  const own = (camera = { control: new AbortController() });
  const { signal } = own.control;
  element("camera").textContent = "Stop the camera";
  say("Waiting for the camera…");
  try {
    await openCamera(signal, () => stopCamera("The camera was disconnected."));
  } catch (error) {
    if (signal.aborted) return;
    releaseCamera();
    return say(error.message, "error");
  }
  if (signal.aborted) return;
  reset();
  latestChoice = null;
  own.isLive = true;
  setStage(videoSize(), true);
  showLive(LIVE);
  for await (const { error, ...answer } of watch(liveQuestion, signal)) {
    if (error?.needsKey) element("key-row").hidden = false;
    if (error) showLive(`${withoutFind(error.message)} The camera keeps trying.`, "warning");
    else showLive(LIVE, "", (own.last = answer));
  }
}

function liveQuestion() {
  if (element("form").checkValidity()) return { queries: readQueries(), key: element("key").value.trim() };
  showLive("The camera is on. Now say what to find.");
  return null;
}

// Without an answer there are no boxes, as old ones would lie on a scene that has moved on.
function showLive(text, kind, answer) {
  if (element("status").textContent !== text) say(text, kind); // or it would be read out for each frame
  showAnswer(answer ?? { queries: [], records: [] }, answer?.size);
  const milliseconds = answer && Math.round(answer.milliseconds).toLocaleString("en");
  element("rate").textContent = answer ? `Delay: ${milliseconds} ms` : "No answer yet";
}

function releaseCamera() {
  camera?.control.abort();
  camera = null;
  element("camera").textContent = "Use the camera";
}

// The last frame that was answered becomes the picture, or else the one that is shown.
async function stopCamera(reason) {
  const { isLive, last } = camera;
  const isAnswered = last && JSON.stringify(last.queries) === JSON.stringify(readQueries());
  const frame = isLive && (isAnswered ? last.frame : takeFrame());
  releaseCamera();
  if (!frame) return say("");
  const earlier = view;
  if (!(await show(await frame, {}))) return;
  if (isAnswered) showAnswer(last, picture.size, earlier);
  const found = isAnswered ? ` ${view.found.length} found in its last frame.` : "";
  say((reason ?? "The camera is off.") + found, reason ? "warning" : "");
  remember();
  if (!isAnswered && !reason && element("form").checkValidity()) find();
}

async function choose(chosen, source = {}) {
  if (!chosen || !(await show(chosen, source))) return;
  remember();
  if (element("form").checkValidity()) find();
  else say("Now say what to find.");
}

// In the tab's history, for Back: a browser may drop a page that it has left. The API key is not kept.
function remember() {
  const { textContent, className } = element("status");
  const state = {
    queries: readQueries(),
    nines: element("slider").value,
    kept: picture && { bytes: picture.bytes, name: picture.file.name, source: picture.source },
    answer: !camera?.isLive && view?.envelope && { queries: view.queries, records: view.records, status: [textContent, className] },
  };
  try {
    history.replaceState(state, "");
  } catch {
    history.replaceState({ queries: state.queries, nines: state.nines }, ""); // the picture is past the browser's limit
  }
}

async function restore({ queries, nines, kept, answer }) {
  writeQueries(queries);
  element("slider").value = nines;
  if (!kept || !(await show(new File([kept.bytes], kept.name), kept.source)) || !answer) return;
  showAnswer(answer, picture.size);
  say(...answer.status);
}

async function trySample() {
  const response = await fetch(SAMPLE).catch(() => null);
  if (!response?.ok) return say("The sample could not be fetched. Check that the server is running.", "error");
  suggestSample();
  choose(new File([await response.blob()], "sample.png"), { url: SAMPLE });
}

// The file that the coordinates refer to.
const answeredFile = () => picture.copy ?? picture.file;

async function copyCommand() {
  const file = answeredFile();
  const { url, isOnDisk } = picture.copy ? {} : picture.source;
  const needsSaving = !url && !isOnDisk; // what is pasted or dropped may come from another page, or a screenshot
  element("save-picture").hidden = !needsSaving;
  element("curl").value = curlCommand({ file, url }, view.queries, lowestConfidence(), !element("key-row").hidden);
  element("command").hidden = false;
  const copied = await copy(element("curl"));
  element("copied").textContent = [
    copied ? "Copied." : "This browser would not copy it, so copy it from here.",
    isOnDisk ? `Run it in the folder that holds ${file.name}.` : "",
    needsSaving ? `Save the picture as ${file.name}, and run the command in that folder.` : "",
    element("key-row").hidden ? "" : "It takes the key from the variable LA_NEURON_API_KEY.",
  ].join(" ");
  element("command").scrollIntoView({ block: "nearest" });
}

// The page works without this, so a failure only means asking again.
async function learnAboutServer() {
  const response = await fetch("page.json").catch(() => null);
  const about = response?.ok && (await response.json().catch(() => null));
  if (!about) {
    if (response?.status === 503 && !element("status").textContent) say(LOADING, "warning");
    return setTimeout(learnAboutServer, RETRY_MILLISECONDS);
  }
  if (element("status").textContent === LOADING) say("The model is ready.");
  if (about.needs_key) element("key-row").hidden = false;
  if (about.demo_labels) offerDemo(about.demo_labels);
}

const clicks = {
  add: () => addQuery().focus(),
  stop: () => running.abort(),
  choose: () => element("file").click(),
  sample: trySample,
  camera: () => (camera ? stopCamera() : startCamera()),
  "save-json": () => saveJson(answeredFile(), view, lowestConfidence()),
  "save-drawing": () => saveDrawing(picture, element("picture"), view.shown),
  "save-picture": () => save(answeredFile(), answeredFile().name),
  copy: copyCommand,
  docs: remember,
};
for (const [id, action] of Object.entries(clicks)) element(id).addEventListener("click", action);
element("slider").addEventListener("input", refresh);
element("form").addEventListener("submit", (event) => {
  event.preventDefault();
  find();
});
element("file").addEventListener("change", ({ target }) => {
  choose(target.files[0], { isOnDisk: true });
  target.value = ""; // or choosing the same file again would be no change
});
element("video").addEventListener("resize", () => {
  if (!camera?.isLive) return;
  setStage(videoSize(), true); // as when a phone is turned
  element("marks").replaceChildren();
});
window.addEventListener("pagehide", () => camera && stopCamera("The camera was turned off when you left."));
document.addEventListener("paste", (event) => choose(event.clipboardData.files[0]));
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dragging", type === "dragover");
    if (type === "drop") choose(event.dataTransfer.files[0]);
  });
}

if (history.state) restore(history.state);
else addQuery();
learnAboutServer();
