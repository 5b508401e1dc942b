const reference = document.getElementById("reference");

SwaggerUIBundle({
  domNode: reference,
  url: reference.dataset.document,
  validatorUrl: null, // Its default sends the document's address to an outside service.
  deepLinking: true,
  defaultModelsExpandDepth: 0,
});
