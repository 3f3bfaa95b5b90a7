// The last minute's readings of the load, and the latencies that lie between them.

export const RECENT_SECONDS = 60;

let readings = [];
/** The newest reading that is over a minute old. Without one, the counts are since the start. */
let baseline = null;

export function forgetLatencies() {
  [readings, baseline] = [[], null];
}

/** Returns the last minute's readings, the oldest first. */
export function remember(load) {
  if (load.at !== readings.at(-1)?.at) readings.push(load);
  while (readings[0].at <= load.at - RECENT_SECONDS) baseline = readings.shift();
  return readings;
}

/** The seconds that `countsOf` covers, or null if it covers the server's whole life. */
export const period = () => baseline && readings.at(-1).at - baseline.at;

/** The buckets of the rows that `isWanted`, added up. */
export function countsOf(isWanted) {
  const { bounds, latencies } = readings.at(-1);
  const before = new Map(baseline?.latencies.filter(isWanted).map((row) => [row.tag, row.counts]));
  const sums = Array(bounds.length + 1).fill(0);
  for (const { tag, counts } of latencies.filter(isWanted)) {
    const news = counts.map((count, n) => count - (before.get(tag)?.[n] ?? 0));
    const wasReset = news.some((count) => count < 0); // its app was deleted, and deployed again
    (wasReset ? counts : news).forEach((count, n) => (sums[n] += count));
  }
  return sums;
}

/** Interpolated within its bucket, as Prometheus does. Infinity beyond the last bound. */
export function quantile(part, counts, bounds) {
  let rank = part * counts.reduce((sum, count) => sum + count);
  if (!rank) return null;
  for (const [n, upper] of bounds.entries()) {
    const lower = bounds[n - 1] ?? 0;
    if (rank <= counts[n]) return lower + ((upper - lower) * rank) / counts[n];
    rank -= counts[n];
  }
  return Infinity;
}
