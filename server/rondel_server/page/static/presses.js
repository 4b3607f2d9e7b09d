// One press does one thing. A first click often puts another button under the pointer, such as Unpause in place of
// Pause, so the rest of a double click reaches no button. Nor does a key that is held down.

function drop(event) {
  if (!event.target.closest("button")) return;
  event.preventDefault();
  event.stopPropagation();
}

export function ignoreRepeatedPresses() {
  document.addEventListener("click", (event) => event.detail > 1 && drop(event), { capture: true });
  document.addEventListener("keydown", (event) => event.repeat && event.key === "Enter" && drop(event), { capture: true });
}
