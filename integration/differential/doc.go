// Package differential sends the same requests, most of them seeded and random, to etcd and to the system under
// test, and wants the same replies and errors. Each scenario runs on a whole store, where revisions must be equal,
// and on a split one, where they must stand in the same order. compare_test.go holds every allowed difference,
// and generate_test.go names the few requests that are left out because etcd mishandles them.
//
//	go test ./differential -seed 7 -scale 10   # other requests, and ten times as many
//	go test ./differential -system etcd        # checks the test itself
package differential
