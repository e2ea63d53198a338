// Describes elements as plain objects, and brings the document into line with them in place.
//
// An element lives for as long as it is described, so a refresh keeps its focus, its scrolling and
// any click that is under way. Text only ever becomes a text node, so a name can't be markup.

const SVG = "http://www.w3.org/2000/svg";
const drawnFrom = new WeakMap(); // Each node's description, as it was last drawn.

// Describes an element. Besides HTML's attributes there are `key`, which tells the element from its
// siblings when they change places; handlers such as `oninput`; and CSS variables such as `--part`.
export const h = (tag, attributes, ...children) => ({ tag, attributes, children });

// Updates an element's children. A refresh also spares whatever the reader has selected or focused.
export function patch(parent, children, isRefresh) {
  const selection = getSelection();
  const range = selection.isCollapsed ? null : selection.getRangeAt(0);
  const focused = document.activeElement;
  const isHeld = (node) => isRefresh && (node.contains(focused) || !!range?.intersectsNode(node));
  patchChildren(parent, children, isHeld);
}

function patchChildren(parent, children, isHeld) {
  const wanted = new Map(keyed(children));
  const present = new Map([...parent.childNodes].map((node) => [drawnFrom.get(node)?.key ?? node, node]));
  const held = new Set([...present.values()].filter(isHeld));
  // A selection that spans several children would change if any came, went or moved.
  const isFixed = held.size > 1;
  for (const [key, node] of present) {
    if (!wanted.has(key) && !held.has(node) && !isFixed) node.remove();
  }
  let next = parent.firstChild;
  for (const [key, child] of wanted) {
    if (isFixed && !present.has(key)) continue;
    const node = present.get(key) ?? create(child, parent);
    update(node, { ...child, key }, isHeld);
    // Moving a node would drop its focus and its selection, so the others move around it.
    if (node === next || held.has(node)) next = node.nextSibling;
    else if (!isFixed) parent.insertBefore(node, next);
  }
}

// Flattens nested lists of children. One without a key is known by its place, which a sibling
// that is left out as false or null doesn't shift.
function keyed(children, place = "") {
  return children.flatMap((child, index) => {
    if (Array.isArray(child)) return keyed(child, `${place}${index}.`);
    if (!child) return [];
    if (!child.tag) return [[`${place}${index}`, { text: String(child) }]];
    return [[`${child.tag} ${child.attributes.key ?? place + index}`, child]];
  });
}

function create({ tag }, parent) {
  if (!tag) return document.createTextNode("");
  const isDrawing = tag === "svg" || parent.namespaceURI === SVG;
  return isDrawing ? document.createElementNS(SVG, tag) : document.createElement(tag);
}

function update(node, wanted, isHeld) {
  const before = drawnFrom.get(node)?.attributes ?? {};
  drawnFrom.set(node, wanted);
  if (!wanted.tag) {
    if (node.data !== wanted.text && !isHeld(node)) node.data = wanted.text;
    return;
  }
  const { key, ...attributes } = wanted.attributes;
  for (const name of Object.keys({ ...before, ...attributes })) {
    if (name !== "key" && attributes[name] !== before[name]) setAttribute(node, name, attributes[name]);
  }
  patchChildren(node, wanted.children, isHeld);
  const isField = node.matches("input, select");
  if (isField && node.value !== String(attributes.value) && !isHeld(node)) node.value = attributes.value;
}

function setAttribute(element, name, value) {
  if (name.startsWith("on")) element[name] = value;
  else if (name.startsWith("--"))
    element.style.setProperty(name, value); // The page's policy forbids `style`.
  else if (value === false || value == null) element.removeAttribute(name);
  else element.setAttribute(name, value);
}
