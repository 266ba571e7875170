// The form's rows, each a task and its text.
const SAMPLE_LABELS = "circle, square, diamond";

const list = document.getElementById("queries");
let isDemo = false;

function fitToTask(row) {
  const [select, input] = row.children;
  for (const option of select.options) option.disabled = isDemo && !option.dataset.demo;
  if (select.selectedOptions[0].disabled) select.selectedIndex = 0;
  const { key, example, demo } = select.selectedOptions[0].dataset;
  input.disabled = !key;
  input.placeholder = key ? `e.g. ${isDemo ? demo : example}` : "";
}

export function addQuery() {
  const row = document.getElementById("query").content.firstElementChild.cloneNode(true);
  const [select, input, remove] = row.children;
  select.addEventListener("change", () => fitToTask(row));
  remove.addEventListener("click", () => {
    row.remove();
    document.getElementById("add").focus();
  });
  fitToTask(row);
  list.append(row);
  return input;
}

// `fields` are the query's keys in a request.
export function readQueries() {
  return Array.from(list.children, ({ children: [select, input] }) => {
    const { value: task, text: name, dataset: { key } } = select.selectedOptions[0];
    return key ? { title: `${name}: ${input.value}`, fields: { task, [key]: input.value } } : { title: name, fields: { task } };
  });
}

export function writeQueries(queries) {
  list.replaceChildren();
  for (const { fields: { task, ...text } } of queries) {
    const input = addQuery();
    input.previousElementSibling.value = task;
    input.value = Object.values(text)[0] ?? "";
    fitToTask(input.parentElement);
  }
}

export function suggestSample() {
  for (const { children: [select, input] } of list.children) {
    input.value ||= select.value === "detect" ? SAMPLE_LABELS : (select.selectedOptions[0].dataset.demo ?? "");
  }
}

// The demo model answers anything with confidence, so offer only what it knows.
export function offerDemo(labels) {
  isDemo = true;
  for (const row of list.children) fitToTask(row);
  const textContent = `This is the demo model. It knows only ${new Intl.ListFormat("en-GB").format(labels)}, as in the sample.`;
  Object.assign(document.getElementById("demo"), { textContent, hidden: false });
}
