// The form of sampling settings.
import { byId, recall, remember } from "./dom.js";

const form = byId("sampling");
const numbers = form.querySelectorAll("input[type=number]");

for (const [name, value] of Object.entries(recall("sampling", {}))) {
  if (form.elements[name]) form.elements[name].value = value;
}
form.oninput = () => remember("sampling", Object.fromEntries(new FormData(form)));
form.onsubmit = (event) => event.preventDefault();

export function showDefaults(state) {
  for (const input of numbers) input.placeholder = state.defaults[input.name] ?? "no limit";
  form.elements.reasoning.disabled = !state.can_think;
}

// Null, after pointing at the field, if one is not valid. `reveal` brings the form into view first.
export function readSampling(reveal) {
  if (!form.checkValidity()) {
    reveal();
    form.reportValidity();
    return null;
  }
  const { seed, reasoning, system } = form.elements;
  // The page picks the seed, so that it knows it even for a reply that is stopped.
  const chosen = seed.value.trim() || crypto.getRandomValues(new Uint32Array(1))[0];
  const settings = { seed: BigInt.asUintN(64, BigInt(chosen)).toString(), system: system.value.trim() };
  for (const input of numbers) {
    if (input.value !== "") settings[input.name] = input.valueAsNumber;
  }
  if (reasoning.value && !reasoning.disabled) settings.enable_thinking = reasoning.value === "on";
  return settings;
}
