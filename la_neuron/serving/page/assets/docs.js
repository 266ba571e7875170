// Starts Swagger UI. It is a file, as the content security policy allows no inline script.
document.documentElement.classList.toggle("dark-mode", matchMedia("(prefers-color-scheme: dark)").matches);

const examplesThatRun = () => ({
  // Swagger UI takes JSON Lines for JSON, and would put the example's text between quotes.
  afterLoad({ fn }) {
    const { getSampleSchema } = fn;
    fn.getSampleSchema = (schema, type, config, example) =>
      typeof example === "string" ? example : getSampleSchema(schema, type, config, example);
  },
  wrapComponents: {
    // For the same reason, it would say that it cannot parse a reply of several lines.
    responseBody: (Original, { React }) => (props) =>
      React.createElement(Original, /jsonl|ndjson/.test(props.contentType) ? { ...props, contentType: "" } : props),
    // A new chooser for each type of file, or it would name a file that is no longer sent.
    RequestBody: (Original, { React }) => (props) =>
      React.createElement(Original, { ...props, key: /^image|pdf$/.test(props.contentType) ? props.contentType : "text" }),
  },
  statePlugins: {
    oas3: {
      wrapActions: {
        // It would keep the last body, even a file, and send it under the new content type.
        setRequestContentType: (original, { oas3Actions, oas3Selectors, specSelectors }) => (choice) => {
          const { value: type, pathMethod } = choice;
          const earlier = oas3Selectors.requestContentType(...pathMethod);
          original(choice);
          if (!earlier || earlier === type) return;
          const isFile = specSelectors.specJson().getIn(["paths", ...pathMethod, "requestBody", "content", type, "schema", "format"]);
          const value = isFile ? undefined : oas3Selectors.selectDefaultRequestBodyValue(...pathMethod);
          oas3Actions.setRequestBodyValue({ value, pathMethod });
        },
      },
    },
  },
});

// Swagger UI quotes each word of a command, which would keep the shell from filling this in, unless it starts with "-".
const KEY_OPTION = '-H "Authorization: Bearer $LA_NEURON_API_KEY"';

const curlWithoutKey = () => ({
  wrapComponents: {
    curl: (Original, { React, Im }) => (props) => {
      const headers = props.request.get("headers").filterNot((_, name) => /^authorization$/i.test(name));
      const curlOptions = Im.List(headers.size < props.request.get("headers").size ? [KEY_OPTION] : []);
      return React.createElement(Original, { ...props, request: props.request.merge({ headers, curlOptions }) });
    },
  },
});

SwaggerUIBundle({
  dom_id: "#browser",
  url: new URL("openapi.json", location.origin + location.pathname).href,
  deepLinking: true,
  defaultModelsExpandDepth: 0, // or each click draws every schema again
  validatorUrl: null, // by default, another site
  plugins: [examplesThatRun, curlWithoutKey],
  // It does not know that a reply in JSON Lines is text.
  responseInterceptor: async (reply) => {
    if (reply.data instanceof Blob) reply.data = reply.text = await reply.data.text();
    return reply;
  },
});

// Back to the page that the reader came from, which still has its picture.
document.querySelector("nav a").addEventListener("click", (event) => {
  const earlier = window.navigation?.entries().findLast(({ url }) => url === event.target.href);
  if (!earlier || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  navigation.traverseTo(earlier.key);
});
