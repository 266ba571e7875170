// Starts Swagger UI. It is a file, as the content security policy allows no inline script.
document.documentElement.classList.toggle("dark-mode", matchMedia("(prefers-color-scheme: dark)").matches);
SwaggerUIBundle({
  dom_id: "#browser",
  url: new URL("openapi.json", location.origin + location.pathname).href,
  deepLinking: true,
  validatorUrl: null, // by default, another site
});
