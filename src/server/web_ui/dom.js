// Small helpers for the document. Strings only ever become text nodes.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// Hides the node when there is no text. An alert is read out at each change, so equal text is left alone.
export function showText(node, text) {
  if (node.textContent !== (text ?? "")) node.textContent = text ?? "";
  node.hidden = !text;
}

export function announce(text) {
  byId("announcer").textContent = text;
}

export function count(number, noun) {
  return `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
}

export function rateText(rate) {
  return `${rate.toLocaleString("en", { maximumFractionDigits: rate < 100 ? 1 : 0 })} tok/s`;
}

// What survives a reload of this tab. A browser may refuse to store, and the page then works from memory.
export function recall(name, fallback) {
  try {
    return JSON.parse(sessionStorage.getItem(`lockstep.1.${name}`)) ?? fallback;
  } catch {
    return fallback;
  }
}

export function remember(name, value) {
  try {
    sessionStorage.setItem(`lockstep.1.${name}`, JSON.stringify(value));
    return true;
  } catch (error) {
    console.warn(`The ${name} will not survive a reload: ${error.message}`);
    return false;
  }
}
