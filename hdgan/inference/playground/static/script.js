const form = document.querySelector("form");
const fields = form.elements;
const statusElement = document.querySelector("[role=status]");
const gallery = document.querySelector("section");
let isRequestPending = false;
let hasFormChanged = false;

// `state` is "idle", "busy" or "error".
function setStatus(message, state = "idle") {
  statusElement.textContent = message;
  statusElement.className = state;
  gallery.ariaBusy = state === "busy";
}

function renderControls() {
  fields.interpolation_weight.disabled = !fields.second_caption.value.trim();
  for (const element of document.querySelectorAll("[data-value-of]")) {
    element.textContent = fields[element.dataset.valueOf].valueAsNumber.toFixed(2);
  }
}

function createFigure(sideOutputs, caption) {
  const figure = document.createElement("figure");
  for (const { url, scale, file_name } of sideOutputs) {
    const link = Object.assign(document.createElement("a"), { href: url, download: file_name });
    link.append(Object.assign(new Image(), { src: url, alt: caption }), `${scale} px`);
    figure.prepend(link);
  }
  return figure;
}

// Returns the figures for the form's current values, with the status message and state to show beside them.
async function requestFigures() {
  const parameters = Object.fromEntries(new FormData(form));
  if (!parameters.caption.trim()) return { message: "Type a caption." };
  const invalidField = form.querySelector(":invalid");
  if (invalidField) {
    const label = invalidField.labels[0].textContent.trim();
    return { message: `${label}: ${invalidField.validationMessage}`, state: "error" };
  }
  let response;
  try {
    const headers = { "Content-Type": "application/json" };
    response = await fetch("generate", { method: "POST", headers, body: JSON.stringify(parameters) });
    const { error, samples } = await response.json();
    if (error) return { message: error, state: "error" };
    const figures = samples.map((sideOutputs) => createFigure(sideOutputs, parameters.caption));
    return { figures, message: "Click an image to download it." };
  } catch {
    const message = response
      ? `The server returned no images (HTTP status ${response.status}). See the output of hdgan serve.`
      : "The server did not respond. Check that hdgan serve is running.";
    return { message, state: "error" };
  }
}

// At most one request is pending, and the last one has the form's latest values.
async function updatePage() {
  renderControls();
  hasFormChanged = true;
  if (isRequestPending) return;
  isRequestPending = true;
  setStatus("Generating…", "busy");
  let result;
  while (hasFormChanged) {
    hasFormChanged = false;
    result = await requestFigures();
    gallery.replaceChildren(...(result.figures ?? []));
  }
  isRequestPending = false;
  setStatus(result.message, result.state);
}

form.addEventListener("input", updatePage);
form.addEventListener("submit", (event) => event.preventDefault());
document.querySelector("#randomize_seed").addEventListener("click", () => {
  fields.seed.value = Math.floor(Math.random() * 1e6);
  updatePage();
});
// After Back or Forward, the browser restores the form's values later than this script runs, without an input event.
// It skips disabled fields, so none is disabled before then.
window.addEventListener("pageshow", () => setTimeout(updatePage));
