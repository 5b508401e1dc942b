const reference = document.getElementById("reference");

SwaggerUIBundle({
  domNode: reference,
  url: reference.dataset.document,
  validatorUrl: null, // Its default sends the document's address to an outside service.
  deepLinking: true,
  docExpansion: "none", // A long list is drawn only as it is scrolled to, so a browser's search would miss routes.
  filter: true,
  defaultModelsExpandDepth: 0,
});
