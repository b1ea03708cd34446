// Real work with the JavaScript SDK.
const assert = require('node:assert/strict')
const { Sandbox, CommandExitError, TimeoutError } = require('e2b')

async function main() {
  const sandbox = await Sandbox.create({ metadata: { sdk: 'java script' } })
  let noticed
  const firstEvent = new Promise((resolve) => (noticed = resolve))
  const watch = await sandbox.files.watchDir('.', noticed)
  await sandbox.files.write([
    { path: 'sum.py', data: "open('the sum', 'w').write(str(sum(range(101))))" },
    { path: 'deep/bytes', data: new Uint8Array([0, 255, 13, 10]).buffer },
  ])
  assert.equal((await firstEvent).name, 'sum.py')
  await watch.stop()

  await sandbox.commands.run('python3 sum.py')
  assert.equal(await sandbox.files.read('the sum'), '5050')
  assert.equal(await (await fetch(await sandbox.downloadUrl('the sum'))).text(), '5050')
  assert.deepEqual([...(await sandbox.files.read('deep/bytes', { format: 'bytes' }))], [0, 255, 13, 10])
  await assert.rejects(sandbox.commands.run('exit 7'), (error) => error instanceof CommandExitError && error.exitCode === 7)
  await assert.rejects(sandbox.commands.run('sleep 500', { timeoutMs: 1000 }), TimeoutError)

  let shown = ''
  const terminal = await sandbox.pty.create({ cols: 90, rows: 30, onData: (data) => (shown += Buffer.from(data)) })
  await sandbox.pty.sendInput(terminal.pid, Buffer.from('stty size; exit\n'))
  await terminal.wait()
  assert.match(shown, /30 90/)

  const [listed] = await Sandbox.list({ query: { metadata: { sdk: 'java script' } } }).nextItems()
  assert.equal(listed.sandboxId, sandbox.sandboxId)
  const waiting = await sandbox.commands.run('head -n 1', { background: true, stdin: true, timeoutMs: 0 })
  await waiting.disconnect()
  await sandbox.pause()
  assert.equal(await sandbox.isRunning(), false)
  const resumed = await Sandbox.connect(sandbox.sandboxId)
  const again = await resumed.commands.connect(waiting.pid)
  await resumed.commands.sendStdin(waiting.pid, 'resumed\n')
  assert.equal((await again.wait()).stdout, 'resumed\n')
  await resumed.kill()
  console.log('done')
}

main().catch((error) => {
  console.error(error)
  process.exit(1)
})
