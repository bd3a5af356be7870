//go:build root

package soak

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/flotilla-kv/flotilla/integration/cluster"
	"github.com/flotilla-kv/flotilla/internal/must"
)

// TestPowerLoss guards S3, S4 and L1 under bbolt as well as the journal. All
// nodes keep their files on one loop-mounted ext4. Its image holds only what
// has reached the device, so a copy is what a power cut would leave of them all.
func TestPowerLoss(t *testing.T) {
	d := newDevice(t)
	c := cluster.New(t, cluster.Options{System: cluster.Flotilla})
	for _, n := range c.Nodes {
		n.Config["data_dir"] = filepath.Join(d.mountPoint, n.Name)
	}
	r := newRig(t, c)
	for began := time.Now(); time.Since(began) < *duration; {
		t.Logf("three power cuts: %+v", r.round(func() {
			for range 3 {
				r.WaitReady()
				r.pause(2 * time.Second)
				d.cutPower(c)
				r.Start()
			}
		}))
	}
}

type device struct {
	t                 *testing.T
	image, mountPoint string
}

func newDevice(t *testing.T) device {
	dir := cluster.Dir(t, "powerloss")
	d := device{t, filepath.Join(dir, "image"), filepath.Join(dir, "mount")}
	must.Succeed(t, os.Mkdir(d.mountPoint, 0o700))
	d.run("mkfs.ext4", "-q", "-E", "lazy_itable_init=0,lazy_journal_init=0", d.image, "4G")
	d.mount()
	t.Cleanup(func() { d.run("umount", d.mountPoint) })
	return d
}

func (d device) run(program string, args ...string) {
	d.t.Helper()
	_, err := cluster.Run(program, args...)
	must.Succeed(d.t, err)
}

// mount keeps ext4 from making up for a missing sync.
func (d device) mount() {
	d.run("mount", "-o", "loop,commit=600,noauto_da_alloc", d.image, d.mountPoint)
}

func (d device) cutPower(c *cluster.Cluster) {
	for _, n := range c.Nodes {
		n.Pause()
	}
	survivor := d.image + ".copy"
	cluster.Eventually(d.t, "a copy of one moment", func(context.Context) error {
		before := d.modified()
		if d.run("cp", "--sparse=always", d.image, survivor); !d.modified().Equal(before) {
			return errors.New("the image changed meanwhile")
		}
		return nil
	})
	c.Kill()
	d.run("umount", d.mountPoint)
	must.Succeed(d.t, os.Rename(survivor, d.image))
	d.mount()
}

func (d device) modified() time.Time {
	info, err := os.Stat(d.image)
	must.Succeed(d.t, err)
	return info.ModTime()
}
