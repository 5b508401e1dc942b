const reference = document.getElementById("reference");

SwaggerUIBundle({
  domNode: reference,
  url: reference.dataset.document,
  validatorUrl: null, // Its default sends the document's address to an outside service.
  deepLinking: true,
  docExpansion: "none", // Unfolded, the list is so long that it is drawn only as it is scrolled to.
  filter: true,
  defaultModelsExpandDepth: 0,
});
