// node generate.js PROMPT FILE.png [HOST:PORT]
import { writeFileSync } from "node:fs";
import { fileURLToPath } from "node:url";
import grpc from "@grpc/grpc-js";
import { loadSync } from "@grpc/proto-loader";

const [prompt, file, target = "127.0.0.1:50051"] = process.argv.slice(2);
const includeDirs = [fileURLToPath(new URL("../../protos", import.meta.url))];
const { Gateway } = grpc.loadPackageDefinition(loadSync("baton/v1/gateway.proto", { includeDirs })).baton.v1;

const gateway = new Gateway(target, grpc.credentials.createInsecure());
const headers = new grpc.Metadata();
if (process.env.BATON_API_KEY) headers.set("authorization", `Bearer ${process.env.BATON_API_KEY}`);

try {
  const chunks = [];
  for await (const event of gateway.Generate({ prompt }, headers)) {
    if (event.text?.text) process.stdout.write(event.text.text);
    if (event.image) chunks.push(event.image.data);
    if (event.done) console.log(`\nseed ${event.done.seed}`);
  }
  writeFileSync(file, Buffer.concat(chunks));
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
} finally {
  gateway.close();
}
