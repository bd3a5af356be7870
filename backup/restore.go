package backup

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	mathrand "math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/boltfile"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

// The size of a bbolt file is a multiple of sector, so the remainder shows whether a digest follows.
const sector = 512

// ErrNoDigest refuses a file that is cut short, or was copied from etcd's data directory.
var ErrNoDigest = errors.New("it does not end in a digest")

// RestoreOptions change what Restore does.
type RestoreOptions struct {
	// Bump is added to the revision, and history is compacted to the result.
	Bump int64
	// SkipDigest skips the check of the file's digest. Its structure is still checked.
	SkipDigest bool
}

// Restored says what a restored store holds.
type Restored struct {
	statemachine.Image
	Versions int64
	// Owner is the ID of the user that the files belong to.
	Owner int
}

// Restore fills dir, which must hold no store, with the contents of a snapshot. The seeds found a cluster from it when they start (K6). If
// Restore fails, dir is as it was.
func Restore(ctx context.Context, file *io.SectionReader, dir string, options RestoreOptions) (_ Restored, err error) {
	if options.Bump < 0 || options.Bump > maxRevision {
		return Restored{}, fmt.Errorf("expected a bump of 0 to %d, got %d", int64(maxRevision), options.Bump)
	}
	made := missingDirs(dir)
	defer func() {
		for i := 0; err != nil && i < len(made); i++ {
			_ = os.Remove(made[i]) // Remove leaves a directory that is not empty.
		}
	}()
	loader, err := storage.NewLoader(dir)
	if err != nil {
		return Restored{}, err
	}
	defer func() { err = errors.Join(err, loader.Abort()) }()
	digest, err := digestOf(ctx, file, !options.SkipDigest)
	if err != nil {
		return Restored{}, err
	}
	restored, err := ReadSnapshot(file, func(c *wire.Change) error {
		if err := ctx.Err(); err != nil {
			return err
		}
		return loader.AppendVersion(storage.Key(storage.KV, c.Kv.Key), versionOf(c), c.Kv.Value)
	})
	if err != nil {
		return Restored{}, err
	}
	from := &wire.Restore{Digest: digest, Bump: options.Bump, Revision: restored.Revision}
	if options.Bump > 0 {
		if restored.Revision += options.Bump; restored.Revision > maxRevision {
			return Restored{}, fmt.Errorf("the bump takes the revision past %d", int64(maxRevision))
		}
		restored.Compacted = restored.Revision
	}
	header, err := restored.Restore([]byte(rand.Text()+rand.Text()), loader.SetRecord)
	if err != nil {
		return Restored{}, err
	}
	err = loader.Finish(from, mathrand.Uint64(), &wire.RangeState{
		Desc: wire.FirstDescriptor(loader.StoreID()), AppliedIndex: wire.InitialIndex, AppliedTerm: wire.InitialTerm, Machine: header,
	})
	if err != nil {
		return Restored{}, err
	}
	restored.Owner, err = inheritOwner(dir, made)
	return restored, err
}

// missingDirs returns those of dir and its parents that do not exist, innermost first.
func missingDirs(dir string) (missing []string) {
	for dir = filepath.Clean(dir); dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if _, err := os.Lstat(dir); !errors.Is(err, fs.ErrNotExist) {
			break
		}
		missing = append(missing, dir)
	}
	return missing
}

// digestOf hashes the file up to the digest at its end, if it has one.
func digestOf(ctx context.Context, file *io.SectionReader, verify bool) ([]byte, error) {
	size := file.Size()
	if size%sector == sha256.Size {
		size -= sha256.Size
	} else if verify {
		return nil, fmt.Errorf("%w: %w", boltfile.ErrDamaged, ErrNoDigest)
	}
	hash := sha256.New()
	const step = 64 << 20
	for at := int64(0); at < size; at += step {
		if _, err := io.Copy(hash, io.NewSectionReader(file, at, min(step, size-at))); err != nil || ctx.Err() != nil {
			return nil, errors.Join(err, ctx.Err())
		}
	}
	digest, stored := hash.Sum(nil), make([]byte, sha256.Size)
	if !verify {
		return digest, nil
	}
	if _, err := file.ReadAt(stored, size); err != nil {
		return nil, err
	}
	if !bytes.Equal(digest, stored) {
		return nil, fmt.Errorf("%w: its digest does not match", boltfile.ErrDamaged)
	}
	return digest, nil
}

// ReadSnapshot passes a snapshot's key changes to visit, by revision and op. It returns the revisions, leases, users and roles.
func ReadSnapshot(file *io.SectionReader, visit func(*wire.Change) error) (Restored, error) {
	r := Restored{Image: statemachine.Image{Revision: 1, Compacted: -1}}
	var previous []byte
	recognized := false
	err := boltfile.Read(file, file.Size(), func(bucket string, key, value []byte) (err error) {
		recognized = recognized || bucket == keyBucket || bucket == metaBucket || bucket == authBucket
		var c *wire.Change
		if bucket != keyBucket {
			err = parseRecord(&r.Image, bucket, key, value)
		} else if c, err = parseRow(key, value); err == nil && bytes.Equal(key[:positionSize], previous) {
			err = errors.New("both a put and a deletion")
		}
		if err != nil {
			return fmt.Errorf("%w: row %.40q of bucket %s: %w", boltfile.ErrDamaged, key, bucket, err)
		}
		if c == nil {
			return nil
		}
		if r.Revision, previous = c.Kv.ModRevision, append(previous[:0], key[:positionSize]...); len(c.Kv.Key) == 0 {
			return nil
		}
		r.Versions++
		return visit(c)
	})
	if err == nil && !recognized {
		err = fmt.Errorf("%w: it has none of etcd's buckets", boltfile.ErrDamaged)
	}
	r.Revision = max(r.Revision, r.Compacted)
	return r, err
}

func versionOf(c *wire.Change) mst.Version {
	v := mst.Version{Rev: c.Kv.ModRevision, Op: c.Op, Create: c.Kv.CreateRevision, Count: c.Kv.Version, Lease: c.Kv.Lease}
	if statemachine.IsDeletion(c.Kv) {
		v.Kind = mst.Tombstone
	}
	return v
}

// inheritOwner gives files that were restored as root to the owner of the nearest directory that existed before, who is most likely the
// user that runs the node. It returns the files' owner.
func inheritOwner(dir string, made []string) (uid int, _ error) {
	if uid = os.Geteuid(); uid != 0 {
		return uid, nil
	}
	existing := dir
	if len(made) > 0 {
		existing = filepath.Dir(made[len(made)-1])
	}
	info, err := os.Stat(existing)
	if err != nil {
		return 0, err
	}
	owner := info.Sys().(*syscall.Stat_t)
	if owner.Uid == 0 {
		return 0, nil
	}
	// From the inside out, so that the owner cannot enter a new folder before root is done with it.
	for _, path := range slices.Concat(storage.Files(dir), made) {
		if err := os.Lchown(path, int(owner.Uid), int(owner.Gid)); err != nil {
			return 0, fmt.Errorf("the data is restored, but run `chown -R %d:%d %s` before the node starts: %w", owner.Uid, owner.Gid, dir, err)
		}
	}
	return int(owner.Uid), nil
}
