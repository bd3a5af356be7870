// Package security decides who may connect to a node's two ports, and issues
// the certificates for them.
//
// A peer is whoever holds a certificate from the peer CA that carries peerUnit.
// A client's certificate lacks it, so one CA can safely serve both ports.
//
// Certificate files are reread at each handshake. Files that do not make a
// usable set, as halfway through a renewal, leave the last good set in use.
// Connections that are already open are not checked again.
package security
