// Puts figures, times and paths into words.

const byDigits = [0, 1, 2].map((digits) => new Intl.NumberFormat("en", { maximumFractionDigits: digits }));
const small = new Intl.NumberFormat("en", { maximumSignificantDigits: 2 }); // Never rounds to 0.
const TIME_UNITS = [
  ["d", 86400],
  ["h", 3600],
  ["min", 60],
];

export const amount = (value) => (value < 0.1 ? small : byDigits[value >= 100 ? 0 : value >= 10 ? 1 : 2]).format(value);
export const percent = (part) => `${(part < 0.001 ? small : byDigits[part < 0.1 ? 1 : 0]).format(part * 100)}%`;
export const count = (number, noun, plural = `${noun}s`) => `${amount(number)} ${number === 1 ? noun : plural}`;
export const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);
export const sentence = (text) =>
  text.replace(/^[a-z]+\b/, (word) => word[0].toUpperCase() + word.slice(1)).replace(/\.?$/, ".");

// In powers of 1,024, as the commands print sizes.
export function bytes(size) {
  const power = Math.min(5, Math.floor(Math.log2(Math.max(1, size)) / 10));
  return `${byDigits[1].format(size / 1024 ** power)}${"BKMGTP"[power]}`;
}

export function duration(seconds) {
  const [unit, length] = TIME_UNITS.find(([, each]) => seconds >= 2 * each) ?? ["s", 1];
  return `${amount(Math.round(Math.max(0, seconds) / length))} ${unit}`;
}

export function cpuTime(seconds) {
  const [unit, length] = seconds >= 3600 ? ["hour", 3600] : seconds >= 60 ? ["minute", 60] : ["second", 1];
  return count(seconds / length, `CPU-${unit}`);
}

export const since = (time) => duration(Date.now() / 1000 - time);

// A browser's first such format takes long to make, and the first screen needs none.
const dated = (options) => {
  let format;
  return (time) => (format ??= new Intl.DateTimeFormat("en-GB", options)).format(time * 1000);
};
export const clock = dated({ timeStyle: "medium" });
export const minute = dated({ timeStyle: "short" });
export const day = dated({ day: "numeric", month: "short" });
const date = dated({ dateStyle: "medium" });
export const moment = (time) =>
  date(time) === date(Date.now() / 1000) ? clock(time) : `${date(time)}, ${clock(time)}`;

let collator;
export const inNaturalOrder = (a, b) => (collator ??= new Intl.Collator("en", { numeric: true })).compare(a, b);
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
