package wait

import "testing"

func TestStopWaitsForTasksAndRefusesNewOnes(t *testing.T) {
	tasks, ctx := NewTasks(t.Context())
	finished := false
	tasks.Go(func() {
		<-ctx.Done()
		finished = true
	})
	tasks.Stop()
	if !finished {
		t.Error("Stop returned before the task")
	}
	if tasks.Add() || tasks.Go(func() {}) {
		t.Error("a task was added after Stop")
	}
}
