// node graphile.mjs FOLDER URL [SETTINGS_AS_JSON]
// With no settings, it only installs the schema. Otherwise it notes the time of each handler call.
import { appendFileSync } from "node:fs";
import { pathToFileURL } from "node:url";

const [folder, connectionString, settings] = process.argv.slice(2);
const entry = pathToFileURL(`${folder}/node_modules/graphile-worker/dist/index.js`);
const { Logger, run, runMigrations } = await import(entry);
const logger = new Logger(() => (level, message) => level === "error" && console.error(message));

if (settings === undefined) {
  await runMigrations({ connectionString, logger });
} else {
  // This clock is the one that Python reads, less an offset that is found once.
  const offset = Number(process.hrtime.bigint()) / 1e6 - performance.now();
  const times = [];
  setInterval(() => {
    const lines = times.splice(0).map((time) => `${Math.round((offset + time) * 1e3)}e-6\n`);
    appendFileSync(process.env.BENCHMARK_MARKS, lines.join(""));
  }, 100);
  await run({
    logger,
    taskList: { job: async () => void times.push(performance.now()) },
    preset: { worker: { connectionString, ...JSON.parse(settings) } },
  });
}
