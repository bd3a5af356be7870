// Package clients runs real programs, unchanged, against a three-node cluster, and kills its leader under them.
// Each runs on a whole store and on one split inside its keys. The tests need the build tag "clients" and the
// programs on PATH; a test that lacks one says how to install it.
package clients
