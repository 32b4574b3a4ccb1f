// Joins the parts of the page, follows the server's state, and asks for the key.
import { fetchState, setKey } from "./api.js";
import { Chat } from "./chat.js";
import { byId, recall, remember, showText } from "./dom.js";
import { plot } from "./live.js";
import { readSampling, showDefaults } from "./sampling.js";

const POLL_MILLISECONDS = 1000;
const dialog = byId("key-dialog");
let needsKey = false;

// A narrow screen shows one view at a time.
function showView(name) {
  document.body.dataset.view = name;
  for (const button of document.querySelectorAll("nav button")) {
    button.ariaPressed = String(button.dataset.view === name);
  }
}

function askForKey() {
  needsKey = true;
  showText(byId("problem"), "This server needs an API key.");
  byId("enter-key").hidden = false;
  if (!dialog.open) dialog.showModal();
}

async function refresh() {
  const state = await fetchState();
  showText(byId("problem"), state.problem && `This server cannot chat: ${state.problem}`);
  showText(byId("model"), `${state.model} on ${state.device}`);
  byId("model").title = `A context of ${state.context.toLocaleString("en")} tokens`;
  document.title = `${state.model} – Lockstep`;
  byId("attach").hidden = !state.sees;
  showDefaults(state);
  plot(state);
}

// Not without the key, since the server logs each refusal; nor for a tab that nobody sees.
async function poll() {
  try {
    if (!needsKey && !document.hidden) await refresh();
  } catch (failure) {
    if (failure.status === 401) askForKey();
    else showText(byId("problem"), `${failure.message} Trying again…`);
  }
  setTimeout(poll, POLL_MILLISECONDS);
}

dialog.querySelector("form").onsubmit = async (event) => {
  event.preventDefault();
  setKey(byId("key").value.trim());
  try {
    await refresh();
  } catch (failure) {
    setKey("");
    showText(byId("key-error"), failure.status === 401 ? "That is not this server's key." : failure.message);
    byId("key").select();
    return;
  }
  needsKey = false;
  byId("key").value = "";
  showText(byId("key-error"), "");
  byId("enter-key").hidden = true;
  dialog.close();
  byId("message").focus();
};
byId("enter-key").onclick = askForKey;

for (const button of document.querySelectorAll("nav button")) button.onclick = () => showView(button.dataset.view);
byId("new-chat").addEventListener("click", () => showView("chat"));
byId("colour").checked = recall("colour", false);
byId("colour").onchange = () => remember("colour", byId("colour").checked);

new Chat(
  () => readSampling(() => showView("sampling")),
  (failure) => failure.status === 401 && askForKey(),
);
poll();
