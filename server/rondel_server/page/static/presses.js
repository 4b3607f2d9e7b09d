// One rule for every button: it takes no press until it has been where it is, with its label, for a moment.
// So a double click cannot reach what its first click brought up, and nor can a click aimed at what has just moved away.

const MILLISECONDS_TO_NOTICE = 700;
// Quiet buttons and choices only change what is shown.
const GUARDED = "button:not(.quiet, .choice)";

/** For each button: its label and place, and since when it has had each. */
const known = new WeakMap();
let nextLook;
let wasOnAButton = false;

const isRecent = (moment) => performance.now() - moment < MILLISECONDS_TO_NOTICE;

/** Where it is on the page or in its dialog, however far either is scrolled. */
function placeOf(element) {
  const around = element.offsetParent ? placeOf(element.offsetParent) : { x: 0, y: 0 };
  return { x: around.x + element.offsetLeft, y: around.y + element.offsetTop };
}

function look() {
  clearTimeout(nextLook);
  let isAnyHeld = false;
  for (const button of document.querySelectorAll(GUARDED)) {
    const now = performance.now();
    const place = placeOf(button);
    let seen = known.get(button);
    if (seen?.label !== button.textContent) {
      seen = { label: button.textContent, place, labelledAt: now, placedAt: now };
    } else if (Math.hypot(place.x - seen.place.x, place.y - seen.place.y) > button.offsetHeight / 2) {
      seen = { ...seen, place, placedAt: now };
    }
    known.set(button, seen);
    button.ariaDisabled = isRecent(seen.placedAt) ? "true" : null;
    isAnyHeld ||= isRecent(seen.placedAt);
  }
  if (isAnyHeld) nextLook = setTimeout(look, 50);
}

function isMeant(click) {
  const isByKeyboard = click.detail === 0;
  const button = click.target.closest(GUARDED);
  // A slow double click can outlast the moment, and its first click may have brought up a link.
  if (click.detail > 1 && (wasOnAButton || button)) return false;
  wasOnAButton = Boolean(button);
  const seen = button && known.get(button);
  // The focus moves with its button, so a key cannot miss.
  return !seen || !isRecent(isByKeyboard ? seen.labelledAt : seen.placedAt);
}

function drop(event) {
  event.preventDefault();
  event.stopPropagation();
}

export function guardPresses() {
  new MutationObserver(look).observe(document.body, { childList: true, characterData: true, subtree: true });
  new ResizeObserver(look).observe(document.body);
  document.addEventListener("click", (click) => isMeant(click) || drop(click), { capture: true });
  const isHeldDown = (key) => key.repeat && key.key === "Enter" && !key.target.matches("textarea");
  document.addEventListener("keydown", (key) => isHeldDown(key) && drop(key), { capture: true });
}
