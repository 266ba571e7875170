// Sends the queries and reads the stream. Each error says what happened and what to do.
const UNREACHABLE = "The server could not be reached. Check that it is running, and press Find again.";
const BROKE_OFF = "The answer broke off. Check that the server is running, and press Find again.";
const NOT_OURS = "The reply did not come from la-neuron. If a proxy wants you to sign in, reload the page.";

// Yields the records that arrive together, as a list. The very last record is `done`.
export async function* ask(file, queries, key, signal) {
  if (/[^!-~]/.test(key)) throw keyError(key); // no key has such letters, and `fetch` would fail on some
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const fields = queries.map((query) => query.fields);
  // A query string holds only one query. Several go as JSON, and share one pass over the picture.
  const [address, body] =
    fields.length === 1
      ? [`invocations?${new URLSearchParams({ ...fields[0], stream: true })}`, file]
      : ["invocations", JSON.stringify({ queries: fields, stream: true, image: await dataUrl(file) })];
  const response = await fetch(address, { method: "POST", body, headers, signal }).catch(() => fail(UNREACHABLE));
  if (!response.ok) throw Object.assign(await refusal(response, key), { retrySeconds: Number(response.headers.get("retry-after")) });
  if (!/json/.test(response.headers.get("content-type"))) fail(NOT_OURS);
  for await (const records of lines(response)) {
    const failure = records.find((record) => record.error && record.query === undefined);
    yield records.filter((record) => record !== failure);
    if (failure) fail(sentence(failure.error));
    if (records.at(-1)?.done) return;
  }
  fail(BROKE_OFF);
}

// The server's messages begin in lower case, and count queries from 0.
export function sentence(message) {
  const text = message.replace(/^query (\d+)/, (_, index) => `query ${Number(index) + 1}`);
  return text[0].toUpperCase() + text.slice(1) + (/[.?]$/.test(text) ? "" : ".");
}

// For a request that is repeated without the user.
export const withoutFind = (message) => message.replace(", and press Find again.", ".");

function fail(message) {
  throw new Error(message);
}

function keyError(key) {
  const message = key ? "The server refused this API key. Check it, and press Find again." : "This server needs its API key. Type it above.";
  return Object.assign(new Error(message), { needsKey: true });
}

async function refusal(response, key) {
  const record = await response.json().catch(() => null);
  if (record?.type === "UnauthorizedError") return keyError(key);
  if (record?.status && typeof record.error === "string") return new Error(sentence(record.error));
  const advice = response.status === 413 ? "Choose a smaller picture" : "Check that the server behind it is running";
  return new Error(`A proxy answered with status ${response.status}. ${advice}, and press Find again.`);
}

async function* lines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  try {
    for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
      const whole = (rest + chunk.value).split("\n");
      rest = whole.pop();
      yield whole.map((line) => JSON.parse(line));
    }
  } catch {
    fail(BROKE_OFF);
  }
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const onload = ({ target }) => resolve(target.result);
    Object.assign(new FileReader(), { onload, onerror: ({ target }) => reject(target.error) }).readAsDataURL(file);
  });
}
