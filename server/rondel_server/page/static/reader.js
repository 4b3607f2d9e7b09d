// Where the reader is, so that a list that grows follows the run for one at its end, and holds still for any other.

const NEAR_THE_END = 60;
const MILLISECONDS_OF_ATTENTION = 120_000;

let isAtTheEnd = false;
let lastTop = 0;
let lastTouchedAt = -Infinity;

export const isFollowing = () => isAtTheEnd;
export const isReading = () => !isAtTheEnd && performance.now() - lastTouchedAt < MILLISECONDS_OF_ATTENTION;

export function startFollowing() {
  isAtTheEnd = true;
}

export function keepUp() {
  if (isAtTheEnd) scrollTo(0, document.documentElement.scrollHeight);
}

/** The page may have grown since the last scroll, so only a scroll upwards leaves the end. */
function noteScroll() {
  if (scrollY > 0 && innerHeight + scrollY > document.documentElement.scrollHeight - NEAR_THE_END) isAtTheEnd = true;
  else if (scrollY < lastTop) isAtTheEnd = false;
  lastTop = scrollY;
}

export function watchReader() {
  addEventListener("scroll", noteScroll);
  addEventListener("hashchange", () => {
    isAtTheEnd = false;
    lastTop = 0;
  });
  for (const type of ["wheel", "pointerdown", "keydown"]) {
    addEventListener(type, () => (lastTouchedAt = performance.now()), { passive: true });
  }
}
