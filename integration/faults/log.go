package faults

import (
	"fmt"
	"slices"
	"strings"
)

// A cluster that repairs itself would also hide its own bugs, so its log is read for repairs that no fault called for.
var (
	divergence = []string{"a majority has another root", "the replicas disagree", "committed data was lost"}
	lostData   = []string{"cannot use its data, and will", "records do not add up", "copying what is readable", "the store is damaged", "index is damaged", "rebuilding damaged pages"}
)

// CheckLogLine returns an error if a node reports a loss that nothing explains. damaged
// says that its files were tampered with, which still must not make replicas diverge.
func CheckLogLine(line string, damaged bool) error {
	says := func(text string) bool { return strings.Contains(line, text) }
	if slices.ContainsFunc(divergence, says) || !damaged && slices.ContainsFunc(lostData, says) {
		return fmt.Errorf("no fault explains this: %s", line)
	}
	return nil
}
