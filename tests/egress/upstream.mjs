// A web server on port 80, and on port 443 with HTTP/1 and HTTP/2. It logs each request as a line of JSON.
import { createHash } from "node:crypto";
import { appendFileSync, readFileSync } from "node:fs";
import { createServer } from "node:http";
import { createSecureServer } from "node:http2";

const [cert, key, log, token] = process.argv.slice(2);
const held = [];

async function serve(request, response) {
  const { headers, httpVersion } = request;
  const url = new URL(request.url, "http://any");
  const host = headers[":authority"] ?? headers.host;
  appendFileSync(log, JSON.stringify({ host, path: url.pathname, httpVersion, headers }) + "\n");
  if (url.pathname === "/open") return response.end(`open ${host}`);
  if (headers.authorization !== `Bearer ${token}`) return response.writeHead(401).end("who are you");
  switch (url.pathname) {
    case "/redirect":
      return response.writeHead(302, { location: url.searchParams.get("to") }).end();
    case "/hold":
      response.write("first\n");
      return held.push(response);
    case "/release":
      held.splice(0).forEach((one) => one.end("last\n"));
      return response.end();
    case "/digest": {
      const hash = createHash("sha256");
      for await (const part of request) hash.update(part);
      return response.end(hash.digest("hex"));
    }
    case "/big":
      return response.end(Buffer.alloc(8 << 20, "x"));
    case "/repo/info/refs":
      return response.end(`${"1".repeat(40)}\trefs/heads/welcome\n`);
    case "/repo/HEAD":
      return response.end("ref: refs/heads/welcome\n");
    default:
      return response.end("welcome");
  }
}

const tls = { cert: readFileSync(cert), key: readFileSync(key), allowHTTP1: true };
createServer(serve).listen(80, () => createSecureServer(tls, serve).listen(443, () => console.log("ready")));
