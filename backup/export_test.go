package backup

// For the tests that need whole clusters, which import this package.
const (
	MaxSaves   = maxSaves
	StallLimit = stallLimit
)

var ReadSnapshot = readSnapshot
