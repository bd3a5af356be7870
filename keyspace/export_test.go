package keyspace

// ForgetFirstLeader does what a failed poll of range 1's leader does.
func (k *Keyspace) ForgetFirstLeader() { k.routes.forget(k.routes.first, k.routes.first.outlet.Load()) }
