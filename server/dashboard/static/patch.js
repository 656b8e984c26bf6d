// Makes a part of the page equal to its fresh copy, and touches only what differs. Elements that
// stay keep their focus, their selection, what was typed into them, and whether they are open.

// What makes a node the same one as before. Nodes with equal keys are paired in their order.
function keyOf(node) {
  if (node.nodeType !== Node.ELEMENT_NODE) return node.nodeName;
  if (node.id) return `#${node.id}`;
  if (node.matches("a")) return `a ${node.getAttribute("href")}`;
  if (node.matches("tr, li")) {
    const name = node.querySelector("th a, [id]");
    return `${node.tagName} ${name ? keyOf(name) : node.querySelector("th")?.textContent}`;
  }
  return `${node.tagName} ${node.classList[0]}`;
}

function patchText(old, text) {
  const before = old.data;
  if (before === text) return;
  const shorter = Math.min(before.length, text.length);
  let [head, tail] = [0, 0];
  while (head < shorter && before[head] === text[head]) head++;
  while (head + tail < shorter && before.at(-1 - tail) === text.at(-1 - tail)) tail++;
  old.replaceData(head, before.length - head - tail, text.slice(head, text.length - tail));
}

function patchAttributes(old, fresh) {
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
}

function patchChildren(old, fresh) {
  const unused = new Map();
  for (const child of old.childNodes) {
    const key = keyOf(child);
    if (!unused.has(key)) unused.set(key, []);
    unused.get(key).push(child);
  }
  const wanted = [...fresh.childNodes].map((child) => {
    const same = unused.get(keyOf(child))?.shift();
    if (same) patch(same, child);
    return same ?? child;
  });
  for (const child of [...unused.values()].flat()) child.remove();

  // A node that is moved loses the focus and the selection, so the others move around it.
  const holding = (inner) => wanted.find((child) => child.contains(inner));
  const fixed = holding(document.activeElement) ?? holding(getSelection().anchorNode);
  let next = old.firstChild;
  for (const child of wanted) {
    if (child === next || child === fixed) next = child.nextSibling;
    else old.insertBefore(child, next);
  }
}

export function patch(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) return patchText(old, fresh.data);
  if (old.isEqualNode(fresh)) return;
  patchAttributes(old, fresh);
  patchChildren(old, fresh);
}
