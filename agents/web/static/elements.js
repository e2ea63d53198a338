// Builds elements and words figures. Text only ever becomes a text node, so a name can't be markup.

export function html(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

export function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

// The policy forbids style attributes, but not setting a property.
export function styled(element, variables) {
  for (const [name, value] of Object.entries(variables)) element.style.setProperty(name, value);
  return element;
}

// Replaces an element's children, and gives the keyboard's focus to the one of the same key.
export function refill(element, children) {
  const key = element.contains(document.activeElement) ? document.activeElement.key : undefined;
  element.replaceChildren(...children);
  if (key === undefined) return;
  const controls = [...element.querySelectorAll("button, summary")];
  controls.find((each) => each.key === key)?.focus({ preventScroll: true });
}

const formats = [0, 1, 2].map((digits) => new Intl.NumberFormat("en", { maximumFractionDigits: digits }));

const small = new Intl.NumberFormat("en", { maximumSignificantDigits: 2 }); // Never rounds to 0.

export const amount = (value) => (value < 0.1 ? small : formats[value >= 100 ? 0 : value >= 10 ? 1 : 2]).format(value);
export const percent = (part) => `${(part < 0.001 ? small : formats[part < 0.1 ? 1 : 0]).format(part * 100)}%`;
export const count = (number, noun) => `${amount(number)} ${noun}${number === 1 ? "" : "s"}`;
export const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);
export const clock = (seconds) => new Date(seconds * 1000).toLocaleTimeString("en-GB");
export const duration = (seconds) =>
  seconds < 120 ? `${Math.round(seconds)} s` : `${Math.round(seconds / 60)} min`;

export const parentOf = (path) => path.slice(0, Math.max(0, path.lastIndexOf("/")));
export const lastOf = (path) => path.slice(path.lastIndexOf("/") + 1);
export const isWithin = (name, ancestor) => name === ancestor || name.startsWith(`${ancestor}/`);

export function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}
