// One answer, as marks on the picture and the rows that are linked to them.
// Labels come from the user and from the model, so they only ever reach the page as textContent.
import { sentence } from "./request.js";

// Dark enough for white letters.
const COLOURS = ["#1f5fd6", "#c2185b", "#00796b", "#b45309", "#6d28d9", "#4d7c0f", "#0e7490", "#b91c1c"];
const UNMATCHED_COLOUR = "#757575";
const UNMATCHED = "The grey boxes are unmatched: the model gave them a label that you did not ask for. They are not counted.";
const MOST_CAPTIONS = 25; // more would hide the picture and each other, so then only the active box has one

const marks = document.getElementById("marks");

function create(tag, className, textContent = "") {
  return Object.assign(document.createElement(tag), { className, textContent });
}

// Two decimals past its nines, as on the slider. It is rounded down, so a row never shows more than it has.
export function confidenceText(confidence) {
  return confidence === null ? "" : confidence.toLocaleString("en", { minimumFractionDigits: 20 }).match(/^\d\.9{0,5}\d\d/)[0];
}

export class ResultsView {
  items = [];
  records = []; // all that it takes to show the answer again
  envelope = null; // what the reply says besides its results, once it is whole
  hasWarnings = false;
  #size;
  #colours;
  #pinned = null;

  // Each label keeps the colour that it had in an `earlier` view.
  constructor(queries, size, earlier) {
    this.#colours = earlier?.#colours ?? new Map();
    this.#size = size;
    this.queries = queries;
    this.outcomes = queries.map(() => null); // each a result or an error
    this.sections = queries.map(({ title }) => {
      const section = create("section", "");
      section.append(create("h2", "", title));
      return section;
    });
    marks.replaceChildren();
    document.getElementById("found").replaceChildren(...this.sections);
  }

  get shown() {
    return this.items.filter((item) => !item.row.hidden);
  }

  get found() {
    return this.items.filter((item) => !item.isUnmatched);
  }

  take(record) {
    const { query, detection, result, done, ...rest } = record;
    if (detection) return this.#add(query, detection, "labels" in this.queries[query].fields).mark.classList.add("unfinished");
    this.records.push(record);
    if (result) this.#finish(query, result);
    else if (done) this.envelope = rest;
    else {
      this.outcomes[query] = rest;
      this.#warn(query, sentence(rest.error), "error");
    }
  }

  // Returns whether any unfinished box is left.
  abandon() {
    this.outcomes.forEach((outcome, query) => outcome || this.#warn(query, "This answer is unfinished."));
    return marks.querySelector(".unfinished") !== null;
  }

  // Returns how many of those found are left. A box keeps its number, whatever is hidden.
  filter(lowest) {
    this.items.sort((first, second) => first.query - second.query);
    let count = 0;
    for (const item of this.items) {
      const isForClick = this.outcomes[item.query]?.element; // a doubtful match is why there is no click
      item.row.hidden = item.mark.hidden = !isForClick && (item.confidence ?? 1) < lowest;
      const number = item.isUnmatched ? "?" : ++count;
      if (item.number === number) continue;
      item.number = item.row.firstChild.textContent = number;
      item.mark.lastChild.textContent = `${number} ${item.label}`;
    }
    if (this.#pinned?.row.hidden) this.#pin(null);
    const { shown } = this;
    shown.forEach(({ row }, index) => (row.tabIndex = index ? -1 : 0)); // the arrow keys reach the others
    marks.classList.toggle("crowded", shown.length > MOST_CAPTIONS);
    return shown.filter((item) => !item.isUnmatched).length;
  }

  // The result is the authority: it may drop or merge boxes that were streamed.
  #finish(query, result) {
    for (const item of this.items.filter((each) => each.query === query)) {
      item.mark.remove();
      item.row.remove();
    }
    this.items = this.items.filter((each) => each.query !== query);
    this.outcomes[query] = result;
    const added = [
      [result.xyxy, result.labels, result.confidence, result.class_id],
      [result.points, result.point_labels, result.point_confidence, result.point_class_id],
    ].flatMap(([places, labels, confidences, ids]) =>
      places.map((coordinates, at) => {
        const detection = { coordinates, label: labels[at], confidence: confidences[at], class_id: ids[at] };
        return this.#add(query, detection, result.classes.length > 0);
      }),
    );
    if (added.every((item) => item.isUnmatched)) this.sections[query].firstChild.after(create("p", "", "Nothing was found."));
    if (added.some((item) => item.isUnmatched)) this.#warn(query, UNMATCHED);
    for (const notice of result.notices) this.#warn(query, sentence(notice));
    if (result.element) this.#tellClick(query, result.element);
  }

  #tellClick(query, { status, point, reason }) {
    if (point) this.sections[query].firstChild.after(create("p", "", `Click at x ${point[0]}, y ${point[1]}.`));
    if (status === "ambiguous") this.#warn(query, "Several things match, so there is no safe click.");
    if (status === "unsure") this.#warn(query, `There is no safe click, as ${reason}.`);
  }

  #warn(query, text, kind = "warning") {
    this.hasWarnings = true;
    this.sections[query].firstChild.after(create("p", kind, text));
  }

  #colour(series) {
    if (!this.#colours.has(series)) this.#colours.set(series, COLOURS[this.#colours.size % COLOURS.length]);
    return this.#colours.get(series);
  }

  #add(query, { label, coordinates, confidence, class_id }, hasClasses) {
    const isUnmatched = hasClasses && class_id === null;
    const item = { query, label, coordinates, confidence, isUnmatched };
    item.colour = isUnmatched ? UNMATCHED_COLOUR : this.#colour(`${query} ${label}`);
    if (isUnmatched) item.label = `(unmatched) ${label}`; // first, as a long caption is cut short
    item.mark = this.#mark(coordinates);
    item.row = this.#row(item);
    for (const each of [item.mark, item.row]) {
      each.style.setProperty("--colour", item.colour);
      each.onpointerenter = each.onfocus = () => this.#activate(item);
      each.onpointerleave = each.onblur = () => this.#activate(this.#pinned);
      each.onclick = () => this.#pin(item === this.#pinned ? null : item);
    }
    item.row.onkeydown = (event) => this.#step(item, event);
    marks.append(item.mark);
    this.sections[query].append(item.row);
    this.items.push(item);
    return item;
  }

  #mark(coordinates) {
    const [x1, y1, x2 = x1, y2 = y1] = coordinates.map((at, index) => (100 * at) / this.#size[index % 2]);
    const place = { x: Math.min(x1, x2), y: Math.min(y1, y2), width: Math.abs(x2 - x1), height: Math.abs(y2 - y1) };
    const mark = create("div", coordinates.length === 2 ? "point" : "");
    for (const [name, value] of Object.entries(place)) mark.style.setProperty(`--${name}`, value);
    mark.append(create("span", "mark"), create("span", "caption"));
    mark.firstChild.style.zIndex = Math.round(1000 - (place.width * place.height) / 10); // a box inside another can be reached
    return mark;
  }

  #row({ label, coordinates, confidence }) {
    const names = coordinates.length === 2 ? ["x", "y"] : ["x1", "y1", "x2", "y2"];
    const row = Object.assign(create("button", "row"), { type: "button", ariaPressed: "false" });
    row.append(
      create("span", "number"),
      create("span", "label", label),
      create("span", "confidence", confidenceText(confidence)),
      create("span", "place", coordinates.map((at, index) => `${names[index]} ${Math.round(at)}`).join(", ")),
    );
    return row;
  }

  #step(item, event) {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!step) return;
    event.preventDefault();
    this.shown[this.shown.indexOf(item) + step]?.row.focus();
  }

  #activate(active) {
    for (const item of this.items) {
      for (const each of [item.mark, item.row]) each.classList.toggle("active", item === active);
    }
  }

  #pin(item) {
    this.#pinned?.row.setAttribute("aria-pressed", false);
    item?.row.setAttribute("aria-pressed", true);
    item?.row.scrollIntoView({ block: "nearest" });
    this.#activate((this.#pinned = item));
  }
}
