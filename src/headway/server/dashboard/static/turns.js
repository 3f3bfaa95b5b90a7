// The last minute of each device's turns, pieced together from the server's short readings.
// Instants are seconds on the device's own clock, so the clocks of nodes need not agree.

import { CLASSES } from "./words.js";

const KEPT_SECONDS = 60;
const OVERLAP_SECONDS = 1.5;
/** A better turn that starts this soon after a worse one's end has taken the device from it. */
const HANDOVER_SECONDS = 0.02;
/** On a busy machine it can take this long. It then counts only if the worse work goes on after. */
const SLOW_HANDOVER_SECONDS = 0.5;

const devices = new Map();

const clock = () => Date.now() / 1000; // unlike performance.now, it runs on while a laptop sleeps

export const forgetTurns = () => devices.clear();

/** How far back a reading that is asked for now must reach, for no device to have a gap. */
export function nextReach() {
  const at = clock();
  const missing = [...devices.values()].map(
    (device) => Math.abs(at - device.heard) + device.now - device.wholeUntil,
  );
  const seconds = devices.size ? Math.max(...missing) + OVERLAP_SECONDS : KEPT_SECONDS;
  return { at, seconds: Math.min(KEPT_SECONDS, Math.ceil(seconds)) };
}

/** Returns the devices. It changes none that it has returned before, so a caller may keep them. */
export function absorb(data, reach) {
  for (const reading of data.devices) {
    const known = devices.get(reading.id) ?? { turns: [], wholeUntil: -Infinity };
    const fresh = reading.turns.map(([tag, rank, start, end]) => ({ tag, rank, start, end }));
    const before = fresh[0]?.start ?? Infinity;
    const kept = known.turns.filter(
      (turn) => turn.start < before && turn.end > reading.now - KEPT_SECONDS,
    );
    // A busy server reads late, and may then miss turns. The next reading reaches back for them.
    const joins = reach.seconds === KEPT_SECONDS || reading.now - reach.seconds <= known.wholeUntil;
    devices.set(reading.id, {
      ...reading,
      turns: [...kept, ...fresh],
      knownFrom: reading.known_from && Math.min(reading.known_from, kept[0]?.start ?? before),
      wholeUntil: joins ? reading.now : known.wholeUntil,
      heard: reach.at,
      isSilent: false,
    });
  }
  for (const [id, device] of devices) {
    if (data.devices.some((reading) => reading.id === id)) continue;
    if (clock() - device.heard > KEPT_SECONDS) devices.delete(id);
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
