// Package migration moves a store from real etcd to Flotilla and back, with
// the commands that an operator would use.
package migration
