// Package backup moves a whole store in and out: it saves and restores etcd's
// snapshot files, and imports etcdctl's listings.
//
// Saving pins one immutable state of each range, on this node or another, and
// merges their histories by revision straight into the client's stream.
//
// Invariants:
//   - A snapshot holds exactly the keys and history of one revision. Its leases
//     and users are as of that revision, or slightly later. Without a
//     quorum it holds what one node has applied (K3).
//   - Saving writes nothing to disk, and takes no lock that a request needs.
//   - A snapshot gets its digest only if every record in it passed its checksum.
//   - A restore that fails leaves the data directory as it was.
//   - History is read in windows of bounded size, so a save never holds all keys or values in memory (I2).
package backup
