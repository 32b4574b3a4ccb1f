// The images that wait to go with the next message: pasted, dropped or chosen. Each is a data URL.
import { announce, byId, element, showText } from "./dom.js";

const TYPES = ["image/jpeg", "image/png", "image/webp", "image/gif"];

export const thumbnail = (src) => element("img", { src, alt: "Your image" });

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file);
  });
}

export class Tray {
  urls = [];

  constructor() {
    const chooser = byId("chooser");
    chooser.accept = TYPES.join();
    chooser.onchange = () => this.#read([...chooser.files]).then(() => (chooser.value = ""));
    byId("attach").onclick = () => chooser.click();
    addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
    addEventListener("drop", (event) => this.#take(event, event.dataTransfer));
    // Cells that are copied from a sheet come as text and as an image of it.
    addEventListener("paste", (event) => event.clipboardData.getData("text/plain") || this.#take(event, event.clipboardData));
  }

  set(urls) {
    this.urls = urls;
    const button = (url, index) => {
      const onclick = () => this.set(this.urls.toSpliced(index, 1));
      const label = `Remove image ${index + 1}`;
      return element("button", { type: "button", ariaLabel: label, title: label, onclick }, thumbnail(url));
    };
    byId("tray").replaceChildren(...urls.map(button));
  }

  #take(event, { files }) {
    if (files.length === 0) return;
    event.preventDefault();
    this.#read([...files]);
  }

  async #read(files) {
    const refuse = (text) => showText(byId("refusal"), text);
    refuse(byId("attach").hidden ? "This model does not see images." : "");
    for (const file of byId("attach").hidden ? [] : files) {
      const url = TYPES.includes(file.type) && (await dataUrl(file).catch(() => null));
      if (url) this.set([...this.urls, url]);
      if (url) announce(`Added ${file.name}`);
      else refuse(`${file.name} cannot be read as a JPEG, PNG, WebP or GIF image.`);
    }
  }
}
