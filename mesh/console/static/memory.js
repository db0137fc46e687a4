// A pod's memory as a treemap: each model's area is its share of the capacity.

import { el, hue, plural, size, visible } from "./dom.js";

// A nearly empty pod would show nothing, so its models get at least this much of the width.
const MIN_SHARE = 0.25;
// The box's usual shape, which is what blocks are made square for.
const ASPECT = 2.2;

export function memory(pod) {
  const blocks = pod.largest.map((model) => {
    const node = block(model.name || model.id, model.bytes, hue(model.name || model.id));
    node.classList.toggle("loading", !model.loaded);
    node.title = visible(`${model.id}, ${size(model.bytes)}${model.loaded ? "" : ", loading"}`);
    return { node, bytes: model.bytes };
  });
  const others = pod.models - blocks.length;
  if (others) {
    const bytes = pod.usedBytes - total(blocks);
    const node = block(plural(others, "other"), bytes, "others");
    node.title = `${plural(others, "smaller model")}, ${size(bytes)}`;
    blocks.unshift({ node, bytes });
  }
  const sized = blocks.filter((each) => each.bytes).sort((a, b) => b.bytes - a.bytes);
  const share = Math.min(pod.usedBytes / (pod.capacityBytes || 1), 1);
  const width = share && Math.max(share, MIN_SHARE);
  tile(sized, 0, 0, width, 1);

  const room = size(Math.max(pod.capacityBytes - pod.usedBytes, 0));
  const free = el(
    "div.free",
    pod.capacityBytes > 0 && el("span", `${room} free`),
    width > share && el("span", "(not to scale)"),
  );
  place(free, width, 0, 1 - width, 1);
  const box = el("div.memory", sized.map((each) => each.node), free);
  box.setAttribute("role", "img");
  box.setAttribute("aria-label", `${plural(pod.models, "model")} in ${size(pod.usedBytes)}`);
  return box;
}

function block(name, bytes, colour) {
  return el(`div.block.${colour}`, el("b", name), el("span", size(bytes)));
}

const total = (blocks) => blocks.reduce((sum, each) => sum + each.bytes, 0);

// Cuts the longer side where the blocks' sizes divide most evenly, and repeats in both parts.
function tile(blocks, x, y, width, height) {
  if (blocks.length < 2) return blocks.forEach(({ node }) => place(node, x, y, width, height));
  const all = total(blocks);
  let [count, first] = [1, blocks[0].bytes];
  while (count < blocks.length - 1 && first + blocks[count].bytes / 2 < all / 2) {
    first += blocks[count++].bytes;
  }
  const [head, tail, part] = [blocks.slice(0, count), blocks.slice(count), first / all];
  if (width * ASPECT > height * 1.6) {
    tile(head, x, y, width * part, height);
    tile(tail, x + width * part, y, width * (1 - part), height);
  } else {
    tile(head, x, y, width, height * part);
    tile(tail, x, y + height * part, width, height * (1 - part));
  }
}

function place(node, ...fractions) {
  const [left, top, width, height] = fractions.map((each) => `${each * 100}%`);
  Object.assign(node.style, { left, top, width, height });
}
