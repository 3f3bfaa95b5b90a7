// The last minute of each device's turns, pieced together from the server's short readings.
// Instants are seconds on the device's own clock, so the clocks of nodes need not agree.

import { CLASSES } from "./words.js";

const KEPT_SECONDS = 60;
const OVERLAP_SECONDS = 1.5;
/** A better turn that starts this soon after a worse one's end has taken the device from it. */
const HANDOVER_SECONDS = 0.02;

const devices = new Map();

const clock = () => Date.now() / 1000; // unlike performance.now, it runs on while a laptop sleeps

export const forgetTurns = () => devices.clear();

/** How far back the next reading must reach for no device to have a gap. */
export function secondsMissing() {
  const heard = Math.min(...[...devices.values()].map((device) => device.heard));
  const silence = devices.size ? Math.abs(clock() - heard) : KEPT_SECONDS;
  return Math.min(KEPT_SECONDS, Math.ceil(silence + OVERLAP_SECONDS));
}

/** Returns the devices. It changes none that it has returned before, so a caller may keep them. */
export function absorb(data) {
  for (const reading of data.devices) {
    const fresh = reading.turns.map(([tag, rank, start, end]) => ({ tag, rank, start, end }));
    const before = fresh[0]?.start ?? Infinity;
    const kept = (devices.get(reading.id)?.turns ?? []).filter(
      (turn) => turn.start < before && turn.end > reading.now - KEPT_SECONDS,
    );
    const knownFrom = reading.known_from && Math.min(reading.known_from, kept[0]?.start ?? before);
    const turns = [...kept, ...fresh];
    devices.set(reading.id, { ...reading, turns, knownFrom, heard: clock(), isSilent: false });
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
    return last && turn.rank < last.rank && turn.start - last.end < HANDOVER_SECONDS;
  });
}
