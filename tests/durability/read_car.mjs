// Reads an export with the JavaScript IPLD libraries alone, as docs/journal.md describes it.
import { readFile } from 'node:fs/promises'
import { CarReader } from '@ipld/car'
import * as dagCbor from '@ipld/dag-cbor'
import { CID } from 'multiformats/cid'
import * as raw from 'multiformats/codecs/raw'
import { sha256 } from 'multiformats/hashes/sha2'

const car = await CarReader.fromBytes(await readFile(process.argv[2]))
const blocks = {}
for await (const { cid, bytes } of car.blocks()) {
  const isFile = cid.code === raw.code
  const encodedAgain = isFile ? bytes : dagCbor.encode(dagCbor.decode(bytes))
  blocks[cid] = CID.createV1(cid.code, await sha256.digest(encodedAgain)).toString()
}

const roots = await car.getRoots()
const heads = [...roots]
const reached = new Set()
const lanes = {}

async function read (link) {
  if (!CID.asCID(link)) throw new Error(`not a link: ${link}`)
  reached.add(link.toString())
  return (await car.get(link)).bytes
}

async function follow (link) {
  return dagCbor.decode(await read(link))
}

for (const head of heads) {
  const records = [await follow(head)]
  while (records[0].prev) records.unshift(await follow(records[0].prev))
  for (const record of records) {
    if (record.record === 'prompt') await follow(record.setup)
    if (record.definition) await follow(record.definition)
    for (const file of record.files ?? []) await read(file.data)
    if (record.record === 'child') heads.push(record.cid)
    // A lane that is named by its id is one of the roots.
    if (record.record === 'start' && record.previous && !record.previous_lane) heads.push(record.previous)
    if (record.record === 'turn' && record.previous && !record.previous.lane) heads.push(record.previous.cid)
  }
  lanes[records[0].id] = { cid: head.toString(), records: records.map(each => each.record) }
}
console.log(JSON.stringify({ roots: roots.map(String), blocks, lanes, reached: [...reached] }))
