package kubernetes

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync/atomic"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	etcdkubernetes "go.etcd.io/etcd/client/v3/kubernetes"
	"go.uber.org/zap"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apiserver/pkg/apis/example"
	examplev1 "k8s.io/apiserver/pkg/apis/example/v1"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/cacher"
	"k8s.io/apiserver/pkg/storage/etcd3"
	suite "k8s.io/apiserver/pkg/storage/testing"
	"k8s.io/apiserver/pkg/storage/value"
	"k8s.io/utils/clock"

	"github.com/flotilla-kv/flotilla/integration/cluster"
	"github.com/flotilla-kv/flotilla/internal/must"
)

const podPrefix = "/pods/"

var pods = schema.GroupResource{Resource: "pods"}

func newPod() runtime.Object     { return &example.Pod{} }
func newPodList() runtime.Object { return &example.PodList{} }

// store is kube-apiserver's etcd backend for pods, with the hooks that the suite asks for.
type store struct {
	storage.Interface
	client      *etcdkubernetes.Client
	reads       *suite.KVRecorder
	lists       *suite.KubernetesRecorder
	codec       *breakableCodec
	prefixer    *suite.PrefixTransformer
	transformer *swappableTransformer
}

// newStore empties the cluster first, so that tests can take turns on it.
func newStore(t *testing.T, c *cluster.Cluster) *store {
	client, err := etcdkubernetes.New(clientv3.Config{Endpoints: c.Endpoints(), Logger: zap.NewNop()})
	must.Succeed(t, err)
	t.Cleanup(func() { _ = client.Close() })
	_, err = client.Delete(t.Context(), "", clientv3.WithPrefix())
	must.Succeed(t, err)

	s := &store{
		client:      client,
		lists:       suite.NewKubernetesRecorder(client.Kubernetes),
		codec:       &breakableCodec{Codec: podCodec(t)},
		prefixer:    suite.NewPrefixTransformer([]byte("test!"), false),
		transformer: &swappableTransformer{},
	}
	s.reads = suite.NewKVRecorder(client.KV, s.lists)
	client.KV, client.Kubernetes = s.reads, s.lists
	s.transformer.set(s.prefixer)

	compactor := etcd3.NewCompactor(client.Client, 0, clock.RealClock{}, nil)
	t.Cleanup(compactor.Stop)
	versioner := storage.APIObjectVersioner{}
	leases := etcd3.NewDefaultLeaseManagerConfig()
	leases.ReuseDurationSeconds = 1
	backend, err := etcd3.New(client, compactor, s.codec, newPod, newPodList, "", podPrefix, pods,
		s.transformer, leases, etcd3.NewDefaultDecoder(s.codec, versioner), versioner)
	must.Succeed(t, err)
	t.Cleanup(backend.Close)
	s.Interface = backend
	return s
}

func podCodec(t *testing.T) runtime.Codec {
	scheme := runtime.NewScheme()
	metav1.AddToGroupVersion(scheme, metav1.SchemeGroupVersion)
	must.Succeed(t, errors.Join(example.AddToScheme(scheme), examplev1.AddToScheme(scheme)))
	return serializer.NewCodecFactory(scheme).LegacyCodec(examplev1.SchemeGroupVersion)
}

// cached puts kube-apiserver's watch cache in front of the store.
func (s *store) cached(t *testing.T) storage.Interface {
	cache, err := cacher.NewCacherFromConfig(cacher.Config{
		Storage:             s.Interface,
		Versioner:           s.Versioner(),
		GroupResource:       pods,
		EventsHistoryWindow: cacher.DefaultEventFreshDuration,
		ResourcePrefix:      podPrefix,
		KeyFunc:             func(pod runtime.Object) (string, error) { return storage.NamespaceKeyFunc(podPrefix, pod) },
		GetAttrsFunc:        storage.DefaultNamespaceScopedAttr,
		NewFunc:             newPod,
		NewListFunc:         newPodList,
		Codec:               s.codec,
	})
	must.Succeed(t, err)
	t.Cleanup(cache.Stop)
	must.Succeed(t, cache.Wait(t.Context()))
	delegator := cacher.NewCacheDelegator(cache, s.Interface)
	t.Cleanup(delegator.Stop)
	return delegator
}

func (s *store) raiseRevision(ctx context.Context, t *testing.T) int64 {
	reply, err := s.client.Put(ctx, "unrelated", "")
	must.Succeed(t, err)
	return reply.Header.Revision
}

// compact does one round of kube-apiserver's compactor, and waits until the store has heard of it.
func (s *store) compact(ctx context.Context, t *testing.T, resourceVersion string) {
	revision, err := strconv.ParseInt(resourceVersion, 10, 64)
	must.Succeed(t, err)
	_, _, _, err = etcd3.Compact(ctx, s.client.Client, 0, revision)
	must.Succeed(t, err)
	cluster.Eventually(t, "the store to see the compaction", func(context.Context) error {
		if seen := s.CompactRevision(); seen != revision {
			return fmt.Errorf("it has seen %d, not %d", seen, revision)
		}
		return nil
	})
}

// checkStored wants a pod at the key, stored without the fields that are filled in when it is read.
func (s *store) checkStored(ctx context.Context, t *testing.T, key string) {
	reply, err := s.client.KV.Get(ctx, key)
	must.Succeed(t, err)
	if len(reply.Kvs) != 1 {
		t.Fatalf("%s is not stored", key)
	}
	plain, _, err := s.prefixer.TransformFromStorage(ctx, reply.Kvs[0].Value, value.DefaultContext(key))
	must.Succeed(t, err)
	var pod example.Pod
	must.Succeed(t, runtime.DecodeInto(s.codec, plain, &pod))
	if pod.ResourceVersion != "" {
		t.Errorf("%s is stored with resource version %s", key, pod.ResourceVersion)
	}
}

// checkCalls wants a listing to have decoded each object once, in pages that double in size.
func (s *store) checkCalls(t *testing.T, pageSize, objects uint64) {
	if decoded := s.prefixer.GetReadsAndReset(); decoded != objects {
		t.Errorf("decoded %d objects, want %d", decoded, objects)
	}
	pages := uint64(1)
	for covered := uint64(1); pageSize > 0 && covered < objects; pages++ {
		covered += pageSize << pages
	}
	if calls := s.reads.GetReadsAndReset() + s.reads.GetStreamReadsAndReset(); calls != pages {
		t.Errorf("made %d calls, want %d", calls, pages)
	}
}

func (s *store) podKeys(ctx context.Context) ([]string, error) {
	reply, err := s.client.KV.Get(ctx, podPrefix, clientv3.WithPrefix(), clientv3.WithKeysOnly())
	if err != nil {
		return nil, err
	}
	var keys []string
	for _, kv := range reply.Kvs {
		keys = append(keys, string(kv.Key))
	}
	return keys, nil
}

func (s *store) UpdateTransformer(modify suite.TransformerModifier) (restore func()) {
	before := s.transformer.get()
	s.transformer.set(modify(before))
	return func() { s.transformer.set(before) }
}

func (s *store) UpdatePrefixTransformer(modify suite.PrefixTransformerModifier) (restore func()) {
	return s.UpdateTransformer(func(value.Transformer) value.Transformer {
		copied := *s.prefixer
		return modify(&copied)
	})
}

// breakTransformer makes every stored value unreadable, or readable again.
func (s *store) breakTransformer(broken bool) {
	if broken {
		s.transformer.set(unreadable{s.prefixer})
	} else {
		s.transformer.set(s.prefixer)
	}
}

var errBroken = errors.New("bits flipped")

// errCorrupt is of the backend's unexported type for a value that cannot be read.
var _, _, errCorrupt = etcd3.WithCorruptObjErrorHandlingTransformer(unreadable{}).TransformFromStorage(context.Background(), nil, nil)

type unreadable struct{ value.Transformer }

func (unreadable) TransformFromStorage(context.Context, []byte, value.Context) ([]byte, bool, error) {
	return nil, false, errBroken
}

type swappableTransformer struct {
	current atomic.Pointer[value.Transformer]
}

func (s *swappableTransformer) get() value.Transformer  { return *s.current.Load() }
func (s *swappableTransformer) set(t value.Transformer) { s.current.Store(&t) }

func (s *swappableTransformer) TransformFromStorage(ctx context.Context, data []byte, key value.Context) ([]byte, bool, error) {
	return s.get().TransformFromStorage(ctx, data, key)
}

func (s *swappableTransformer) TransformToStorage(ctx context.Context, data []byte, key value.Context) ([]byte, error) {
	return s.get().TransformToStorage(ctx, data, key)
}

type breakableCodec struct {
	runtime.Codec
	broken atomic.Bool
}

func (c *breakableCodec) Decode(data []byte, kind *schema.GroupVersionKind, into runtime.Object) (runtime.Object, *schema.GroupVersionKind, error) {
	if c.broken.Load() {
		return nil, nil, errBroken
	}
	return c.Codec.Decode(data, kind, into)
}
