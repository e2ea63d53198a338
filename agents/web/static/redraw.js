// Decides when the page is drawn: at once for what the reader asks for, and for a refresh only when
// no row could move from under a click.

const AIMING_MS = 700; // A pointer that has moved so lately may be about to click.
const POSTPONED_MS_MAX = 5000;

let draw;
let isPressed = false;
let movedAt = -Infinity;
let postponedAt = null;
let timer;

// `drawPage` is told whether the drawing is only a refresh.
export function drawWith(drawPage) {
  draw = drawPage;
  for (const type of ["pointerdown", "pointermove", "pointerup", "pointercancel"]) {
    addEventListener(type, (event) => {
      isPressed = event.buttons > 0;
      movedAt = performance.now();
    });
  }
  // A menu that a press has opened takes the release for itself.
  for (const type of ["blur", "change", "contextmenu", "keydown"]) addEventListener(type, () => (isPressed = false));
}

export const redraw = () => draw(false);

// For what merely follows the pointer, which may be selecting text.
export const refreshNow = () => draw(true);

// An answer `isAwaited` if the reader has just asked for it, as by opening a view.
export function refresh({ isAwaited = false } = {}) {
  clearTimeout(timer);
  const now = performance.now();
  postponedAt ??= now;
  const isAiming = now - movedAt < AIMING_MS && now - postponedAt < POSTPONED_MS_MAX;
  if (isPressed || (isAiming && !isAwaited)) {
    timer = setTimeout(refresh, 100, { isAwaited });
  } else {
    postponedAt = null;
    draw(!isAwaited);
  }
}
