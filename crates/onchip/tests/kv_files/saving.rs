use std::fs;

use onchip::ErrorKind::{InvalidInput, Io, OutOfMemory};
use onchip::{Codec, KvCache, KvCacheOptions, KvFormat, SaveOptions, SavedKv};
use onchip_check::Random;
use tempfile::TempDir;

use super::{answers, codecs, extend, family, options};
use crate::common::{cpu, fails, numbers, upload};

#[test]
fn every_format_and_codec_comes_back_bit_for_bit_and_shares_its_pages() {
    let (device, folder) = (cpu(), TempDir::new().unwrap());
    let path = folder.path().join("cache");
    for (&format, codec) in KvFormat::ALL.iter().flat_map(|x| codecs().map(move |codec| (x, codec)))
    {
        let (mut cache, batch) = family(&device, format);
        let save = SaveOptions::new().codec(codec).metadata(b"mine");
        let report = cache.save(&device, &batch, &path, &save).unwrap();
        // 19 tokens of the long branch, 3 and 2 after the last page that is shared, and 3 apart.
        let token = 2 * 2 * (format.bytes_per_head(36) + format.bytes_per_head(20)) as u64;
        assert_eq!(
            (report.raw_bytes, report.file_bytes),
            (27 * token, path.metadata().unwrap().len())
        );
        assert_eq!(report.ratio() > 1.0, codec != Codec::None, "{format} {codec}");

        let (saved, expected) =
            (SavedKv::open(&path).unwrap(), answers(&device, &mut cache, &batch));
        assert_eq!((saved.lengths(), saved.metadata()), (vec![6, 10, 0, 11, 19, 3], &b"mine"[..]));
        assert_eq!(saved.pages(4), cache.used_pages());
        for size in [1, 4, 16] {
            let pages = saved.pages(size);
            let mut copy = KvCache::new(&device, &saved.options().page_size(size), pages).unwrap();
            let restored = copy.restore(&device, &saved).unwrap();
            assert_eq!(
                (answers(&device, &mut copy, &restored), copy.free_pages()),
                (expected.clone(), 0)
            );
        }
    }
}

#[test]
fn a_restored_start_goes_on_as_the_original_does() {
    let (device, folder) = (cpu(), TempDir::new().unwrap());
    let (path, (mut cache, batch)) = (folder.path().join("cache"), family(&device, KvFormat::Int4));
    cache.save(&device, &batch, &path, &SaveOptions::new()).unwrap();
    let mut copy = KvCache::new(&device, &options(KvFormat::Int4), 16).unwrap();
    let restored = copy.restore(&device, &SavedKv::open(&path).unwrap().truncated(9)).unwrap();
    for (&original, &restored) in batch.iter().zip(&restored) {
        cache.truncate(original, cache.length(original).unwrap().min(9)).unwrap();
        extend(&device, &mut cache, original, 2, 5);
        extend(&device, &mut copy, restored, 2, 5);
    }
    assert_eq!(answers(&device, &mut copy, &restored), answers(&device, &mut cache, &batch));
}

#[test]
fn a_long_sequence_crosses_chunks_and_leaves_stale_slots_out() {
    let (device, folder) = (cpu(), TempDir::new().unwrap());
    let shape = KvCacheOptions::new(KvFormat::F32, 4, 128).page_size(256);
    let x = upload(&device, &numbers(&mut Random::new(1), 300 * 512), &[1, 300, 4, 128]);
    let bytes = |cache: &KvCache, sequence| {
        let (path, raw) = (folder.path().join("cache"), SaveOptions::new().codec(Codec::None));
        cache.save(&device, &[sequence], &path, &raw).unwrap();
        (fs::read(&path).unwrap(), SavedKv::open(path).unwrap())
    };
    let mut cache = KvCache::new(&device, &shape, 2).unwrap();
    let sequence = cache.add_sequence();
    cache.append(&device, &[sequence], &[(x.view(), x.view())], None).unwrap();
    cache.truncate(sequence, 270).unwrap();
    let (first, saved) = bytes(&cache, sequence);
    let mut copy = KvCache::new(&device, &shape.page_size(8), 34).unwrap();
    let restored = copy.restore(&device, &saved).unwrap();
    assert!(bytes(&copy, restored[0]).0 == first);
}

#[test]
fn a_cache_that_cannot_take_a_file_stays_as_it_was() {
    let (device, folder) = (cpu(), TempDir::new().unwrap());
    let (path, (cache, batch)) = (folder.path().join("cache"), family(&device, KvFormat::F16));
    cache.save(&device, &batch, &path, &SaveOptions::new()).unwrap();
    let (saved, same) = (SavedKv::open(&path).unwrap(), options(KvFormat::F16));
    for (options, pages, kind, words) in [
        (options(KvFormat::BF16), 16, InvalidInput, "holds f16 with 2 layers"),
        (same.layers(3), 16, InvalidInput, "the cache is f16 with 3 layers"),
        (same.max_length(18), 16, InvalidInput, "max_length of 18"),
        (same, 7, OutOfMemory, "needs 8"),
    ] {
        let mut other = KvCache::new(&device, &options, pages).unwrap();
        fails(other.restore(&device, &saved), kind, words);
        assert_eq!(other.used_pages(), 0);
    }
}

#[test]
fn a_save_replaces_only_a_cache_and_clears_away_abandoned_drafts() {
    let (device, folder) = (cpu(), TempDir::new().unwrap());
    let (at, (cache, batch)) =
        (|name: &str| folder.path().join(name), family(&device, KvFormat::F16));
    let save = |name| cache.save(&device, &batch, at(name), &SaveOptions::new());
    fs::write(at("notes"), "mine").unwrap();
    fails(save("notes"), InvalidInput, "not replaced");
    fails(save(""), InvalidInput, "not replaced");
    fails(save("absent/cache"), Io, "cannot write");
    let large = vec![0; (64 << 20) + 1];
    let options = SaveOptions::new().metadata(&large);
    fails(cache.save(&device, &batch, at("cache"), &options), InvalidInput, "limit of 67108864");
    assert_eq!(fs::read(at("notes")).unwrap(), b"mine");

    let drafts = [".onchip-kv-dead.draft", ".onchip-kv-live.draft"].map(at);
    drafts.iter().for_each(|draft| fs::write(draft, "part").unwrap());
    let live = fs::File::open(&drafts[1]).unwrap();
    live.lock().unwrap();
    fs::write(at("cache"), "").unwrap();
    assert_eq!(save("cache").unwrap(), save("cache").unwrap());
    assert_eq!(
        (drafts.map(|draft| draft.exists()), folder.path().read_dir().unwrap().count()),
        ([false, true], 3)
    );
}

#[cfg(unix)]
#[test]
fn a_save_goes_through_a_link_and_keeps_the_permissions() {
    use std::os::unix::fs::{PermissionsExt, symlink};

    let (device, folder) = (cpu(), TempDir::new().unwrap());
    let ([link, file], (cache, batch)) =
        (["link", "file"].map(|x| folder.path().join(x)), family(&device, KvFormat::F16));
    symlink("file", &link).unwrap();
    let save = |mode| {
        cache.save(&device, &batch, &link, &SaveOptions::new())?;
        let earlier = file.metadata().unwrap().permissions().mode() & 0o777;
        fs::set_permissions(&file, fs::Permissions::from_mode(mode)).unwrap();
        Ok(earlier)
    };
    save(0o600).unwrap();
    assert_eq!((save(0o400).unwrap(), link.is_symlink()), (0o600, true));
    fails(save(0o600), Io, "permission denied");
}
