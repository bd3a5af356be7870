package raftstore

import (
	"strings"
	"testing"

	"github.com/flotilla-kv/flotilla/wire"
)

func TestDiagnose(t *testing.T) {
	for name, tc := range map[string]struct {
		symptoms symptoms
		want     wire.Fitness
		stuck    string
	}{
		"a long apply":                {symptoms{stalledTicks: unexplainedTicks - 1}, wire.Fitness_FITNESS_GOOD, ""},
		"an apply that never ends":    {symptoms{stalledTicks: unexplainedTicks}, wire.Fitness_FITNESS_STUCK, "no entry"},
		"a short wait for a record":   {symptoms{applyError: "record", stalledTicks: 1}, wire.Fitness_FITNESS_GOOD, ""},
		"a long wait for a record":    {symptoms{applyError: "record", stalledTicks: stuckTicks}, wire.Fitness_FITNESS_STUCK, "record"},
		"applying on a full disk":     {symptoms{diskTrouble: "full"}, wire.Fitness_FITNESS_IMPAIRED, ""},
		"stopped by a full disk":      {symptoms{diskTrouble: "full", stalledTicks: stuckTicks}, wire.Fitness_FITNESS_STUCK, "full"},
		"a long pull":                 {symptoms{pulling: true, stalledTicks: unexplainedTicks}, wire.Fitness_FITNESS_IMPAIRED, ""},
		"a pull onto a full disk":     {symptoms{pulling: true, diskTrouble: "full"}, wire.Fitness_FITNESS_STUCK, "full"},
		"no room for what it lacks":   {symptoms{noRoom: "needs 1 GiB"}, wire.Fitness_FITNESS_NO_ROOM, "1 GiB"},
		"a replica that needs repair": {symptoms{quarantined: true, stalledTicks: unexplainedTicks}, wire.Fitness_FITNESS_QUARANTINED, ""},
	} {
		got := tc.symptoms.diagnose()
		if got.level != tc.want || (got.stuck() == "") != (tc.stuck == "") || !strings.Contains(got.stuck(), tc.stuck) {
			t.Errorf("%s: got %v, want %v and stuck with %q", name, got, tc.want, tc.stuck)
		}
	}
}
