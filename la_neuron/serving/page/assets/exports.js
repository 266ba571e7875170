// What can be taken away: the JSON, the drawing and the request. Each leaves out what the slider hides.
import { stem } from "./picture.js";
import { confidenceText } from "./results.js";

// A result's parallel lists, by the one that holds their confidences.
const LISTS = {
  confidence: ["xyxy", "labels", "class_id", "spellings", "whole_image", "certainty", "class_is_guessed"],
  point_confidence: [
    "points", "point_labels", "point_class_id", "point_spellings", "point_certainty", "point_class_is_guessed",
  ],
};
const SMALLEST_SIDE = 320; // a smaller picture is enlarged, or its captions would hide it
const LONGEST_CAPTION = 40;

export function save(blob, download) {
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(blob), download });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000); // the download reads it after the click
}

function filtered(result, lowest) {
  const kept = { ...result };
  for (const [scores, others] of Object.entries(result.error || result.element ? {} : LISTS)) {
    for (const key of [scores, ...others]) kept[key] = result[key].filter((_, at) => (result[scores][at] ?? 1) >= lowest);
  }
  return kept;
}

// In the shape of the reply that the curl command gets.
export function saveJson(file, { outcomes, envelope }, lowest) {
  const results = outcomes.map((outcome) => filtered(outcome, lowest));
  const reply = results.length === 1 ? results[0] : { results: results.map((result, query) => ({ query, ...result })) };
  save(new Blob([JSON.stringify({ ...reply, ...envelope }) + "\n"], { type: "application/json" }), `${stem(file)}.json`);
}

export function saveDrawing({ file, size }, picture, items) {
  const zoom = Math.ceil(SMALLEST_SIDE / Math.max(...size));
  const canvas = Object.assign(document.createElement("canvas"), { width: picture.width * zoom, height: picture.height * zoom });
  const pen = canvas.getContext("2d");
  const unit = Math.max(1, Math.sqrt(canvas.width * canvas.height) / 600);
  pen.drawImage(picture, 0, 0, canvas.width, canvas.height);
  const places = items.map(({ coordinates }) => coordinates.map((at) => (at * canvas.width) / size[0]));
  items.forEach((item, at) => drawMark(pen, item.colour, places[at], unit));
  const plates = [];
  items.forEach((item, at) => drawCaption(pen, item, places[at], unit, plates)); // last, so that no line crosses one
  canvas.toBlob((blob) => save(blob, `${stem(file)}-boxes.png`));
}

function drawMark(pen, colour, [x1, y1, x2, y2], unit) {
  pen.beginPath();
  if (x2 === undefined) pen.arc(x1, y1, 2 * unit, 0, 2 * Math.PI);
  else pen.rect(x1, y1, x2 - x1, y2 - y1);
  const width = (x2 === undefined ? 5 : 2) * unit;
  for (const style of [{ strokeStyle: "white", lineWidth: width + 2 * unit }, { strokeStyle: colour, lineWidth: width }]) {
    Object.assign(pen, style).stroke();
  }
}

// Above the box, or else inside or below it. A caption that would cover one of `plates` in each place is left out.
function drawCaption(pen, { label, confidence, colour }, [x1, y1, x2, y2], unit, plates) {
  const text = `${label.length > LONGEST_CAPTION ? `${label.slice(0, LONGEST_CAPTION)}…` : label} ${confidenceText(confidence)}`;
  Object.assign(pen, { font: `${13 * unit}px system-ui, sans-serif`, textBaseline: "middle", fillStyle: colour });
  const [width, height] = [Math.min(pen.measureText(text).width + 8 * unit, pen.canvas.width), 18 * unit];
  const x = Math.max(0, Math.min(x1, pen.canvas.width - width));
  const tops = x2 === undefined ? [y1 - height - 7 * unit, y1 + 7 * unit] : [y1 - height, y1, y2];
  const y = tops
    .map((top) => Math.max(0, Math.min(top, pen.canvas.height - height)))
    .find((top) => !plates.some((plate) => Math.abs(plate.y - top) < height && x < plate.x + plate.width && plate.x < x + width));
  if (y === undefined) return;
  plates.push({ x, y, width });
  pen.fillRect(x, y, width, height);
  pen.fillStyle = "white";
  pen.fillText(text, x + 4 * unit, y + height / 2, width - 8 * unit);
}

// Between single quotes, a POSIX shell gives a meaning to nothing but the next one.
const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const address = (path) => quoted(new URL(path, location.origin + location.pathname).href);

export function curlCommand({ file, url }, queries, lowest, needsKey) {
  const read = url ? `curl -sS ${address(url)}` : `cat ${quoted(`./${file.name}`)}`;
  const settings = lowest ? { min_confidence: lowest } : {};
  const fields = queries.map((query) => query.fields);
  const post = (path, ...headers) => {
    const all = needsKey ? [...headers, '"Authorization: Bearer $LA_NEURON_API_KEY"'] : headers;
    return ["curl -sS --data-binary @-", ...all.map((header) => `-H ${header}`), address(path)].join(" ");
  };
  if (fields.length === 1) return `${read} |\n  ${post(`invocations?${new URLSearchParams({ ...fields[0], ...settings })}`)}`;
  // The picture is piped into the JSON, as it may be too long for an argument.
  const opening = JSON.stringify({ queries: fields, ...settings, image: "" }).slice(0, -'"}'.length);
  const body = `{ printf %s ${quoted(opening)};\n  ${read} | base64 | tr -d '\\r\\n'; printf '"}'; }`;
  return `${body} |\n  ${post("invocations", quoted("Content-Type: application/json"))}`;
}

// Returns whether it worked. Plain http has no clipboard API, so there the old command copies the selection.
export async function copy(field) {
  try {
    await navigator.clipboard.writeText(field.value);
    return true;
  } catch {
    field.focus();
    field.select();
    return document.execCommand("copy");
  }
}
