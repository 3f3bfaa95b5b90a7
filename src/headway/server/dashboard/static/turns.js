// The last minute of each device's turns, pieced together from the server's short snapshots.
// Instants are seconds on the device's own clock, so the clocks of nodes need not agree.

import { CLASSES } from "./format.js";

const KEPT_SECONDS = 60;
const OVERLAP_SECONDS = 1.5;
/** A better turn that starts this soon after a worse one's end has taken the device from it. */
const HANDOVER_SECONDS = 0.02;
/** A busy machine's handover can take this long. That counts only if the worse work resumes. */
const SLOW_HANDOVER_SECONDS = 0.5;

const devices = new Map();

const clock = () => Date.now() / 1000; // unlike performance.now, it runs on while a laptop sleeps

export const forgetTurns = () => devices.clear();

/** How far back the next snapshot must reach, so that no device has a gap. */
export function nextLookback() {
  const at = clock();
  const missing = [...devices.values()].map(
    (device) => Math.abs(at - device.fetchedAt) + device.now - device.completeUntil,
  );
  const seconds = devices.size ? Math.max(...missing) + OVERLAP_SECONDS : KEPT_SECONDS;
  return { at, seconds: Math.min(KEPT_SECONDS, Math.ceil(seconds)) };
}

/** Returns all devices. Those returned earlier are never mutated, so a caller may keep them. */
export function mergeTurns(data, lookback) {
  for (const snapshot of data.devices) {
    const known = devices.get(snapshot.id) ?? { turns: [], completeUntil: -Infinity };
    const fresh = snapshot.turns.map(([tag, rank, start, end]) => ({ tag, rank, start, end }));
    const before = fresh[0]?.start ?? Infinity;
    const kept = known.turns.filter(
      (turn) => turn.start < before && turn.end > snapshot.now - KEPT_SECONDS,
    );
    // A busy server reads late, and may then miss turns. The next snapshot reaches back for them.
    const from = snapshot.now - lookback.seconds;
    const joins = lookback.seconds === KEPT_SECONDS || from <= known.completeUntil;
    devices.set(snapshot.id, {
      ...snapshot,
      turns: [...kept, ...fresh],
      knownFrom: snapshot.known_from && Math.min(snapshot.known_from, kept[0]?.start ?? before),
      completeUntil: joins ? snapshot.now : known.completeUntil,
      fetchedAt: lookback.at,
      isSilent: false,
    });
  }
  for (const [id, device] of devices) {
    if (data.devices.some((snapshot) => snapshot.id === id)) continue;
    if (clock() - device.fetchedAt > KEPT_SECONDS) devices.delete(id);
    else devices.set(id, { ...device, isSilent: true });
  }
  return [...devices.values()];
}

export const className = (turn) => CLASSES[turn.rank + 1];

/** The turns that took the device from a worse class. */
export function cutsIn(turns) {
  return turns.filter((turn, index) => {
    const last = turns[index - 1];
    if (!last || turn.rank >= last.rank) return false;
    return turn.start - last.end < HANDOVER_SECONDS || resumes(turns, index - 1);
  });
}

/** Whether the class of the turn at `index` goes on after better turns, with no long gap. */
function resumes(turns, index) {
  for (let n = index + 1; turns[n]?.start - turns[n - 1].end < SLOW_HANDOVER_SECONDS; n++) {
    if (turns[n].rank >= turns[index].rank) return true;
  }
  return false;
}
